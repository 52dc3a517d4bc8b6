description: Hardswish from clamps.
class: edge
removes: [hardswish]
needs: [add, clamp, div, mul]
rewrites:
  - function: torch.nn.functional.hardswish
    with: runner.models.rewrites.activations.hardswish
