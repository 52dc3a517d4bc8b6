description: BatchNorm in eval mode as a scale and a shift.
class: rounding
removes: [batch_norm, _native_batch_norm_legit_no_training]
needs: [add, mul]
fallback: true
rewrites:
  - function: torch.nn.functional.batch_norm
    with: runner.models.rewrites.folding.affine
