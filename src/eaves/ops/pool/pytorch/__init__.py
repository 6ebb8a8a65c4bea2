"""Pooling on PyTorch tensors."""
