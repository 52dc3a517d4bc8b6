"""Verdicts from a table with the scores of runs."""
