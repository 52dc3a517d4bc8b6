description: InstanceNorm from means, rescaled so that float16 cannot overflow.
class: rounding
removes: [instance_norm]
needs: [abs, add, amax, clamp, div, mean, mul, sqrt, sub]
rewrites:
  - function: torch.nn.functional.instance_norm
    with: runner.models.rewrites.normalisation.rescaled.instance
