import mortise
from tests.harness import text_model

CPU = "CPUExecutionProvider"


def serialised(graph, **initializers):
    return text_model(graph, 21, **initializers).SerializeToString()


def providers_used(call, *arguments):
    """Those of Mortise that launch anything; none if a real onnxruntime session does the work."""
    with mortise.record(kernels=True) as recording:
        call(*arguments)
    return {event.provider for event in recording.events}
