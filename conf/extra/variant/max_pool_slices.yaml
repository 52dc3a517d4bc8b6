description: Max pooling as the maximum of strided slices.
class: edge
removes: [max_pool2d, max_pool2d_with_indices]
needs: [constant_pad_nd, maximum]
rewrites:
  - function: torch.nn.functional.max_pool2d
    with: runner.models.rewrites.pooling.max_by_slices
