description: Conv1d as Conv2d.
class: identical
removes: [conv1d]
needs: [convolution]
rewrites:
  - function: torch.nn.functional.conv1d
    with: runner.models.rewrites.products.conv1d_as_conv2d
