"""Attention as one operation: two products with any elementwise function and a softmax between them."""
