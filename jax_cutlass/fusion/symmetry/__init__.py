"""Finds the products whose sums are symmetric, and has their kernels compute one triangle."""
