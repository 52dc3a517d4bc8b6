description: RMSNorm from means, rescaled so that float16 cannot overflow.
class: rounding
removes: [rms_norm]
needs: [abs, add, amax, clamp, div, mean, mul, sqrt]
rewrites:
  - function: torch.nn.functional.rms_norm
    with: runner.models.rewrites.normalisation.rescaled.rms
