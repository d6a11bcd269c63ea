"""Number formats and scalar math: one source for the CPU and the GPU."""
