"""What runs inside the user's processes. It needs only the standard library, NumPy and torch."""
