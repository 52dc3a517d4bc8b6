description: torch.norm as the root of a sum of squares.
class: edge
removes: [linalg_vector_norm, norm]
needs: [mul, sqrt, sum]
rewrites:
  - function: torch.norm
    with: runner.models.rewrites.norm.explicit
