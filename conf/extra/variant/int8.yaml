description: Quantize the model with ONNX Runtime's static quantizer.
runtime: int8
file: null  # your own ONNX file in float, in place of an export
optimize: true
keep_float: []  # modules or nodes
per_channel: true
calibration: null  # a command; by default, the first items of the evaluation
