"""The numeric operators of the domain ai.onnx.ml, which exports of classical models contain."""

from mortise.ops.ml import encoders, features, linear, svm, trees

__all__ = ["encoders", "features", "linear", "svm", "trees"]
