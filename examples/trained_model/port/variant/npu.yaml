description: GELU and LayerNorm from simpler ops.
rewrites:
  - {function: torch.nn.functional.gelu, with: npu_ops.gelu}
  - {function: torch.nn.functional.layer_norm, with: npu_ops.layer_norm}
