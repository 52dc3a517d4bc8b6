description: Convert the model and run it in OpenVINO; variant.file names your own .xml or .onnx file.
runtime: openvino
file: null
