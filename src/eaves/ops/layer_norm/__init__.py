"""Layer and RMS normalization, fused with the add before them and an activation."""
