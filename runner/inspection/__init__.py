"""`diff`, `ops` and `blame` for a variant, on the real model and batch."""
