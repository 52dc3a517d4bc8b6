"""Cache keys, and what a run read: all that decides whether a stored result is reused."""
