description: GroupNorm from means, rescaled so that float16 cannot overflow.
class: rounding
removes: [group_norm, native_group_norm]
needs: [abs, add, amax, clamp, div, mean, mul, sqrt, sub]
rewrites:
  - function: torch.nn.functional.group_norm
    with: runner.models.rewrites.normalisation.rescaled.group
