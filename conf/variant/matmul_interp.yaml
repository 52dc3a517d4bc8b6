description: A bilinear resize as two constant matrix products; exact.
task: unet
rewrites:
  - function: torch.nn.functional.interpolate
    with: runner.models.rewrites.resize.by_matmul
