"""Runs products whose sums are symmetric, of which a kernel computes one triangle."""
