"""Whether a run takes the fused kernels: compile and tune them, check them, time them."""
