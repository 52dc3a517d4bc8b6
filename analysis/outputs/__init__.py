"""How two models' outputs differ on the same test items."""
