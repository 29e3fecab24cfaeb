"""Keeps stacked arrays small, and lets kernels use their layers in place, by rewrites of the whole program."""
