description: Hardsigmoid from clamps.
class: edge
removes: [hardsigmoid]
needs: [add, clamp, div]
rewrites:
  - function: torch.nn.functional.hardsigmoid
    with: runner.models.rewrites.activations.hardsigmoid
