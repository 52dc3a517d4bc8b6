"""`diff` and `ops` for a variant, on the real model and batch."""
