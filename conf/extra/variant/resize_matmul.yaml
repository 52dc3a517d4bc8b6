description: A bilinear resize as two constant matrix products.
class: rounding
removes: [upsample_bilinear2d]
needs: [bmm, mm]
finite_only: true
rewrites:
  - function: torch.nn.functional.interpolate
    with: runner.models.rewrites.resize.by_matmul
