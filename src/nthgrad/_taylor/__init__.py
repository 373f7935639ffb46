"""Taylor mode: carrying many derivatives forward through a function, in one pass."""
