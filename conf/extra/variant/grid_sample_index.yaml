description: grid_sample by indexing.
class: rounding
removes: [grid_sampler, grid_sampler_2d]
needs: [add, floor, ge, index, logical_and, lt, mul, sub, where]
rewrites:
  - function: torch.nn.functional.grid_sample
    with: runner.models.rewrites.resampling.grid_sample
