"""Depthwise convolution on CUDA and OpenCL."""
