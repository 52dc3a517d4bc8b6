description: GELU in its tanh form.
class: different
removes: [gelu]
needs: [add, clamp, mul, tanh]
rewrites:
  - function: torch.nn.functional.gelu
    with: runner.models.rewrites.activations.gelu_tanh
