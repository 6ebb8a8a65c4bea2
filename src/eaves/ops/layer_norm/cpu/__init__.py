"""Layer norm on the CPU. `plan.py` divides the work into tasks, and the other files emit the kernels."""
