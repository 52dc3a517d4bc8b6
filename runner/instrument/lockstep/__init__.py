"""Two runs in lockstep: the baseline records each step, and the variant is held to that record."""
