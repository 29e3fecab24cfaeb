"""Times and checks kernels on the GPU, and searches for the fastest."""
