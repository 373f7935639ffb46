"""Finding narrow peaks and fronts in a function, from the arguments of its operations."""
