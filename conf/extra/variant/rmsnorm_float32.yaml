description: RMSNorm from means, computed in float32.
class: rounding
removes: [rms_norm]
needs: [add, div, mean, mul, sqrt]
fallback: true
rewrites:
  - function: torch.nn.functional.rms_norm
    with: runner.models.rewrites.normalisation.in_float32.rms
