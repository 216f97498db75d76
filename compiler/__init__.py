"""From tensor expressions to planned kernels. Knows nothing of ONNX."""
