"""Matrix products for our own operators."""
