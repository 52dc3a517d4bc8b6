description: A cumulative sum as a product with a triangular matrix.
class: rounding
removes: [cumsum]
needs: [bmm]
rewrites:
  - function: torch.cumsum
    with: runner.models.rewrites.products.cumsum
