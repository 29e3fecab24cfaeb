"""Recognises attention from its arithmetic: a product, elementwise work, a softmax and a product."""
