"""Comparing a candidate computation with a reference: the two "sides" of a `diff`."""
