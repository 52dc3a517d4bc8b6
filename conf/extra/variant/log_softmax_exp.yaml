description: Log-softmax from an exponential, a sum and a logarithm.
class: rounding
removes: [log_softmax, _log_softmax]
needs: [amax, exp, log, sub, sum]
rewrites:
  - function: torch.nn.functional.log_softmax
    with: runner.models.rewrites.activations.log_softmax
