description: A cumulative sum as a product with a triangular matrix.
class: rounding
removes: [cumsum]
needs: [bmm]
finite_only: true
rewrites:
  - function: torch.cumsum
    with: runner.models.rewrites.products.cumsum
