"""Local response normalization, across channels and within them."""
