description: Pixel shuffle as reshapes.
class: identical
removes: [pixel_shuffle]
needs: []
rewrites:
  - function: torch.nn.functional.pixel_shuffle
    with: runner.models.rewrites.resampling.pixel_shuffle
