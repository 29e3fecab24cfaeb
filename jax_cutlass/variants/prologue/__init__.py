"""Products whose kernel computes its left operand, element by element, from a matrix and some vectors."""
