"""Runs thin products, attention to a cache and the work between them as one call, whose launches overlap."""
