description: Mish from softplus and tanh.
class: rounding
removes: [mish]
needs: [exp, gt, log1p, mul, tanh, where]
rewrites:
  - function: torch.nn.functional.mish
    with: runner.models.rewrites.activations.mish
