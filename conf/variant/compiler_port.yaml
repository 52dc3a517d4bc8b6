description: explicit_norm and chained_interp together.
task: unet
rewrites:
  - function: torch.norm
    with: runner.models.rewrites.norm.explicit
  - function: torch.nn.functional.interpolate
    with: runner.models.rewrites.resize.chained
