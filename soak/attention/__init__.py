"""Random attentions, with their references."""
