description: BatchNorm in eval mode, folded into any 2-D convolution just before it.
class: rounding
removes: [batch_norm, _native_batch_norm_legit_no_training]
needs: [convolution]
rewrites:
  - function: torch.nn.functional.conv2d
    with: runner.models.rewrites.folding.marking
  - function: torch.nn.functional.batch_norm
    with: runner.models.rewrites.folding.folded
