description: One bilinear resize by 8 as three doublings.
task: unet
rewrites:
  - function: torch.nn.functional.interpolate
    with: runner.models.rewrites.resize.chained
