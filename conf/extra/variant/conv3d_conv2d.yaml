description: Conv3d as a sum of Conv2d.
class: rounding
removes: [conv3d]
needs: [add, constant_pad_nd, convolution]
rewrites:
  - function: torch.nn.functional.conv3d
    with: runner.models.rewrites.products.conv3d_as_conv2d
