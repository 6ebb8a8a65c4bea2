"""Pooling on CUDA and OpenCL."""
