description: Softplus from an exponential and a logarithm.
class: rounding
removes: [softplus]
needs: [clamp, div, exp, gt, log1p, mul, where]
rewrites:
  - function: torch.nn.functional.softplus
    with: runner.models.rewrites.activations.softplus
