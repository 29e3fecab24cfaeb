"""Moves work into the regions of ragged products, where their kernels can do it."""
