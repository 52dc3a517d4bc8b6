description: GELU as x times the sigmoid of 1.702 x.
class: different
removes: [gelu]
needs: [mul, sigmoid]
rewrites:
  - function: torch.nn.functional.gelu
    with: runner.models.rewrites.activations.gelu_sigmoid
