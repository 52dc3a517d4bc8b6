description: A nearest, bilinear or bicubic resize by indexing.
class: rounding
removes: [upsample_nearest2d, upsample_bilinear2d, upsample_bicubic2d]
needs: [add, index, mul, sub]
fallback: true
rewrites:
  - function: torch.nn.functional.interpolate
    with: runner.models.rewrites.resampling.resize_by_index
