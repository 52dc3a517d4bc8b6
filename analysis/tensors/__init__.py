"""Walking, matching and measuring tensors. It needs only the standard library, NumPy and torch."""
