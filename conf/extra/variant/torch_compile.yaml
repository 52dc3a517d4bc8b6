description: Run the model under torch.compile.
runtime: torch_compile
