"""Fuses work along segments of rows into a product: the norm of a head, the maximum of a block, and RoPE."""
