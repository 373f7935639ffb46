"""Finding the part of a model whose own derivative is wrong."""
