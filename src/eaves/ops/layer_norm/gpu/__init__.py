"""Layer norm on CUDA and OpenCL. `plan.py` chooses the kernels in the .cl files, and their geometry."""
