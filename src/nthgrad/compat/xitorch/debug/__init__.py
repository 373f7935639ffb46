"""`xitorch.debug`. `python -m nthgrad.compat.xitorch.debug SCRIPT` runs a script in debug mode."""
