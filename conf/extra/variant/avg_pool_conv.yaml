description: Average pooling as a depthwise convolution.
class: rounding
removes: [avg_pool2d]
needs: [constant_pad_nd, convolution]
rewrites:
  - function: torch.nn.functional.avg_pool2d
    with: runner.models.rewrites.pooling.average_by_convolution
