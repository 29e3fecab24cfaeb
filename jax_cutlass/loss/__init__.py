"""A language model's head and its cross-entropy, computed by three products."""
