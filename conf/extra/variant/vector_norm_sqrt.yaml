description: torch.linalg.vector_norm as the root of a sum of squares.
class: edge
removes: [linalg_vector_norm]
needs: [mul, sqrt, sum]
rewrites:
  - function: torch.linalg.vector_norm
    with: runner.models.rewrites.norm.vector
