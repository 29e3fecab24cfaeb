"""Recognises a softmax cross-entropy of a product by its arithmetic, and replaces it by the operation of `loss/`."""
