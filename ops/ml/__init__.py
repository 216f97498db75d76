"""The numeric operators of the domain ai.onnx.ml, which exports of classical models contain."""

from mortise.ops.ml import features, models

__all__ = ["features", "models"]
