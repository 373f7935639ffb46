"""Programs that use nthgrad. Run one with `python -m examples.<name>`."""
