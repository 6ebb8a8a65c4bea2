"""The GPU kernels of resizing."""
