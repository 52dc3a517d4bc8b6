"""Finding where, inside another runtime, a model parts from PyTorch."""
