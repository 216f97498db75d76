"""Times single operators and small patterns against onnxruntime, to find the slow ones.

`cases.py` says how a case is written, the families list them, and `race.py` times them.
"""
