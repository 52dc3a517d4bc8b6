"""The training loop that both built-in tasks share."""
