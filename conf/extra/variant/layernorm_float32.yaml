description: LayerNorm from means, computed in float32.
class: rounding
removes: [layer_norm, native_layer_norm]
needs: [add, div, mean, mul, sqrt, sub]
fallback: true
rewrites:
  - function: torch.nn.functional.layer_norm
    with: runner.models.rewrites.normalisation.in_float32.layer
