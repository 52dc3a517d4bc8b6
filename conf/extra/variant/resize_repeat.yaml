description: A nearest resize by whole factors as repeats.
class: rounding
removes: [upsample_nearest2d]
needs: []
rewrites:
  - function: torch.nn.functional.interpolate
    with: runner.models.rewrites.resampling.nearest_by_repeating
