description: Cast the weights and inputs to bfloat16, for evaluation.
runtime: bfloat16
