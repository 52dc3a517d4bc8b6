description: Run the model under autocast to bfloat16.
runtime: autocast_bfloat16
