description: Adaptive average pooling as a mean, or two constant matrix products.
class: rounding
removes: [adaptive_avg_pool2d, _adaptive_avg_pool2d]
needs: [bmm, mm]
finite_only: true
rewrites:
  - function: torch.nn.functional.adaptive_avg_pool2d
    with: runner.models.rewrites.pooling.adaptive_average
