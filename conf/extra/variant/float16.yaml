description: Cast the weights and inputs to float16, for evaluation.
runtime: float16
