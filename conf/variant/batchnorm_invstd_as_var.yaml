description: A known bug, which keeps the inverse SD where the variance belongs.
rewrites:
  - function: torch.nn.functional.batch_norm
    with: runner.models.rewrites.batchnorm.invstd_as_var
