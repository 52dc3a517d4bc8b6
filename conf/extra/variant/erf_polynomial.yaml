description: erf from a polynomial and an exponential, to within 1.5e-7.
class: different
removes: [erf]
needs: [add, clamp, exp, lt, mul, neg, reciprocal, sub, where]
rewrites:
  - function: torch.erf
    with: runner.models.rewrites.activations.erf_polynomial
