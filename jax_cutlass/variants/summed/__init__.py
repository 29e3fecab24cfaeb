"""Holds the variant that adds a second, short product to a dense one in the same kernel, as LoRA needs."""
