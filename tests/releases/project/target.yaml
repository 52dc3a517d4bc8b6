unsupported: [gelu]
