"""Whose code runs: the Task interface and its kinds. Nothing outside asks which kind it has."""
