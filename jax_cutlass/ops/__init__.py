"""Argument checks, primitives and their rules, and the plain JAX references."""
