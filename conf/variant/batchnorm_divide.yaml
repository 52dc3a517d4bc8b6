description: BatchNorm as (x - mean) / sqrt(var + eps).
rewrites:
  - function: torch.nn.functional.batch_norm
    with: runner.models.rewrites.batchnorm.divide
