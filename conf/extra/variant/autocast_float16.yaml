description: Run the model under autocast to float16, with no loss scaling.
runtime: autocast_float16
