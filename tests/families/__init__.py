"""Compares tiny decoders from onnxruntime-genai's builder with onnxruntime, without any fallback.

python -m tests.families                   # every family, in fp32 and int4
python -m tests.families qwen3 --provider OpenCLExecutionProvider
"""
