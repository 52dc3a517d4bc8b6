description: Pixel unshuffle as reshapes.
class: identical
removes: [pixel_unshuffle]
needs: []
rewrites:
  - function: torch.nn.functional.pixel_unshuffle
    with: runner.models.rewrites.resampling.pixel_unshuffle
