"""Races Mortise against onnxruntime, OpenVINO and PyTorch. Each part yields one table."""
