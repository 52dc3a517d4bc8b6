description: A bilinear resize by 4, 8 and so on as doublings.
class: different
removes: [upsample_bilinear2d]
needs: [upsample_bilinear2d]
rewrites:
  - function: torch.nn.functional.interpolate
    with: runner.models.rewrites.resize.chained
