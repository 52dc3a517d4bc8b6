description: Export the model and run it in ONNX Runtime; variant.file names your own file.
runtime: onnxruntime
file: null
optimize: true  # the runtime's own fusing of ops
