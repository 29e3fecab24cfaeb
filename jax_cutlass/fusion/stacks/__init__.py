"""Lets kernels read the layers of stacked arrays in place, by rewrites of the whole program as it is lowered."""
