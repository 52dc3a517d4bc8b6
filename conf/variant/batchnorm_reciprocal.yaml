description: BatchNorm as (x - mean) * (1 / sqrt(var + eps)).
rewrites:
  - function: torch.nn.functional.batch_norm
    with: runner.models.rewrites.batchnorm.reciprocal
