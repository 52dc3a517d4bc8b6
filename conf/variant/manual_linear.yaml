description: A linear layer as a broadcast multiply and a sum.
rewrites:
  - function: torch.nn.functional.linear
    with: runner.models.rewrites.linear.by_hand
