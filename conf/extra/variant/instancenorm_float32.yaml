description: InstanceNorm from means, computed in float32.
class: rounding
removes: [instance_norm]
needs: [add, div, mean, mul, sqrt, sub]
fallback: true
rewrites:
  - function: torch.nn.functional.instance_norm
    with: runner.models.rewrites.normalisation.in_float32.instance
