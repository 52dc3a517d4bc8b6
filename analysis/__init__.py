"""What the numbers mean: statistics, score tables, numerics and reports."""
