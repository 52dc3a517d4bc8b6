unsupported: [erf, gelu, layer_norm]
