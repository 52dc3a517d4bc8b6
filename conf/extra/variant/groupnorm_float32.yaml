description: GroupNorm from means, computed in float32.
class: rounding
removes: [group_norm, native_group_norm]
needs: [add, div, mean, mul, sqrt, sub]
fallback: true
rewrites:
  - function: torch.nn.functional.group_norm
    with: runner.models.rewrites.normalisation.in_float32.group
