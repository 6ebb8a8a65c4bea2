"""The element-wise steps on CUDA and OpenCL."""
