"""Rewrites a jaxpr so that its products, with the elementwise work that follows them, are regions."""
