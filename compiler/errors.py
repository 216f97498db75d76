"""What Mortise raises. The names are onnxruntime's."""


class MortiseError(Exception):
    """The base of every error that Mortise raises on purpose."""


class InvalidArgument(MortiseError, ValueError):
    """The caller's inputs or options are wrong."""


class NoSuchFile(MortiseError, FileNotFoundError):
    """The model, or data that it points to, is not there."""


class InvalidProtobuf(MortiseError):
    """The bytes are not an ONNX model."""


class InvalidGraph(MortiseError):
    """The model breaks the rules of ONNX."""


class Unsupported(MortiseError, NotImplementedError):
    """The model is valid, but the allowed providers cannot run it."""


class Fail(MortiseError, RuntimeError):
    """A provider failed while it compiled or ran a partition."""


class DeviceFault(Fail):
    """The device failed, not the model or its inputs, so another provider may take the nodes."""
