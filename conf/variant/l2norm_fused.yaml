description: The five ops of L2Norm as one custom op with its own backward.
rewrites:
  - module: runner.models.layers.L2Norm
    with: runner.models.rewrites.l2norm.Fused
