description: Convert the model and run it in Apache TVM; variant.file names your own .so file.
runtime: tvm
file: null
