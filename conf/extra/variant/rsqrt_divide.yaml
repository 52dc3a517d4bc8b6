description: rsqrt as a division by the root.
class: rounding
removes: [rsqrt]
needs: [add, div, mul, sqrt]
rewrites:
  - function: torch.rsqrt
    with: runner.models.rewrites.activations.rsqrt
