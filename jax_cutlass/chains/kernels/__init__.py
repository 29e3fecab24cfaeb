"""Generates the source and the launches of a chain's stages."""
