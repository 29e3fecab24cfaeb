"""Computes depthwise and narrow grouped convolutions directly, by plain multiply-adds in registers."""
