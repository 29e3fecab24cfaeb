"""Recognises whole computations that have a derivative of their own, and replaces them before differentiation."""
