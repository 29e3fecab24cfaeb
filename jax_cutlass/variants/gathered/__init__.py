"""Runs ragged products that gather the rows of an operand by an index as they load them."""
