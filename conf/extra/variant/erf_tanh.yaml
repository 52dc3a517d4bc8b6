description: erf from tanh, to within 4e-4.
class: different
removes: [erf]
needs: [add, clamp, mul, tanh]
rewrites:
  - function: torch.erf
    with: runner.models.rewrites.activations.erf_tanh
