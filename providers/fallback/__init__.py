"""The providers of last resort: onnxruntime's CPU kernels, then onnx.reference."""
