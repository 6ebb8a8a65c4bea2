"""One C source for CUDA and OpenCL, and a launcher for each."""
