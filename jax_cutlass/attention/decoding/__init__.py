"""Attends from a few queries to a cache of keys and values, on any GPU from sm80 on."""
