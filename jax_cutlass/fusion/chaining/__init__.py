"""Finds the chains in a program: thin products and steps of decoding with no kernel of XLA's between them."""
