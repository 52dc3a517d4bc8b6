description: einsum as batched matrix products.
class: rounding
removes: [einsum]
needs: [bmm]
rewrites:
  - function: torch.einsum
    with: runner.models.rewrites.products.einsum
