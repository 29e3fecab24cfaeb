"""The Hopper kernels of attention, with their generated source and their launches."""
