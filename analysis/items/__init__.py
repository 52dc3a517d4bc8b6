"""Verdicts from a table with the scores of test items."""
