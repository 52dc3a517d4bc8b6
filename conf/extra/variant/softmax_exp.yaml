description: Softmax from an exponential and a sum.
class: rounding
removes: [softmax, _softmax]
needs: [amax, div, exp, sub, sum]
rewrites:
  - function: torch.nn.functional.softmax
    with: runner.models.rewrites.activations.softmax
