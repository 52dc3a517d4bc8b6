description: SiLU as x times its sigmoid.
class: rounding
removes: [silu]
needs: [mul, sigmoid]
rewrites:
  - function: torch.nn.functional.silu
    with: runner.models.rewrites.activations.silu
