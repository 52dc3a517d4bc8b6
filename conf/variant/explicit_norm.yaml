description: A vector's norm as the square root of its sum of squares.
rewrites:
  - function: torch.norm
    with: runner.models.rewrites.norm.explicit
