"""Holds the variant that sums several dense products in one kernel, as LoRA and the gradient of a shared input need."""
