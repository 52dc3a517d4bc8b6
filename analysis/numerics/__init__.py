"""How two computations differ, and which ops they lower to. Needs torch."""
