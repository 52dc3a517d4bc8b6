description: GELU from erf.
class: rounding
removes: [gelu]
needs: [add, erf, mul]
rewrites:
  - function: torch.nn.functional.gelu
    with: runner.models.rewrites.activations.gelu_erf
