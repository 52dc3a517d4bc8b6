description: Convert the model and run it in ExecuTorch; variant.file names your own .pte file.
runtime: executorch
file: null
