description: Max pooling with its padding done beforehand.
class: identical
removes: [max_pool2d, max_pool2d_with_indices]
needs: [constant_pad_nd, max_pool2d_with_indices]
rewrites:
  - function: torch.nn.functional.max_pool2d
    with: runner.models.rewrites.pooling.max_unpadded
