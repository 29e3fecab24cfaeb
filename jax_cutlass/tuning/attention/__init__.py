"""Tunes the passes of attention."""
