description: Linear as a 1x1 Conv2d.
class: rounding
removes: [linear, addmm]
needs: [convolution]
rewrites:
  - function: torch.nn.functional.linear
    with: runner.models.rewrites.products.linear_as_conv2d
