"""Putting a variant's rewrites in force inside a model that knows nothing of them."""
