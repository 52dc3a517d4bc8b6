"""Reading scores that people already have."""
