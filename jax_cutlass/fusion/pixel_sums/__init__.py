"""Moves the sums of a batch norm or a group norm, and those of its derivative, into the epilogues of convolutions."""
