description: Adaptive max pooling as the maxima of slices.
class: edge
removes: [adaptive_max_pool2d]
needs: [amax, cat]
rewrites:
  - function: torch.nn.functional.adaptive_max_pool2d
    with: runner.models.rewrites.pooling.adaptive_max
