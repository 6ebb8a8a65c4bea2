"""Batch normalization, fused with an add and an activation."""
