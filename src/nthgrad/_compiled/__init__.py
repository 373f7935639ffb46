"""Running a small function and its solver's whole loop as one kernel."""
