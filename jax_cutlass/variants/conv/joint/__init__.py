"""Runs the whole backward pass of a short depthwise filter and its activation in one kernel."""
