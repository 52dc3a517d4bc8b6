description: Fused attention as matrix products and a softmax, with masks and grouped heads.
class: rounding
removes: [scaled_dot_product_attention]
needs: [_softmax, bmm, mul, where]
rewrites:
  - function: torch.nn.functional.scaled_dot_product_attention
    with: runner.models.rewrites.attention.by_matmul
