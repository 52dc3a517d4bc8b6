"""Other ways to run a model: another precision, a compiler, or another runtime."""
