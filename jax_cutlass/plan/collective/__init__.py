"""What planning knows about CUTLASS's own kernels: their names, their limits and their tables."""
