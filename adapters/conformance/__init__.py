"""Runs ONNX's own test suite on any provider, and reports on it by operator."""
