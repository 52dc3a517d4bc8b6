description: GELU in its tanh form.
rewrites:
  - function: torch.nn.functional.gelu
    with: my_ops.tanh_gelu
