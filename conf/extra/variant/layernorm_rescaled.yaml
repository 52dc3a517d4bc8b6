description: LayerNorm from means, rescaled so that float16 cannot overflow.
class: rounding
removes: [layer_norm, native_layer_norm]
needs: [abs, add, amax, clamp, div, mean, mul, sqrt, sub]
rewrites:
  - function: torch.nn.functional.layer_norm
    with: runner.models.rewrites.normalisation.rescaled.layer
