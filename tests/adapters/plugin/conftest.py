import onnxruntime
import pytest

from mortise.adapters import plugin
from mortise.compiler.errors import Unsupported


@pytest.fixture(scope="session")
def library():
    try:
        return plugin.get_library_path()
    except Unsupported as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def stock(library):
    """Opens a model in onnxruntime's own session, with the plugin registered."""

    def open_session(provider, model, options=None, *, fallback=False):
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not fallback)))
        source = model.SerializeToString() if hasattr(model, "graph") else model
        listed = [(provider, options or {})]
        return onnxruntime.InferenceSession(source, settings, listed, enable_fallback=False)

    onnxruntime.register_execution_provider_library("mortise", library)
    yield open_session
    onnxruntime.unregister_execution_provider_library("mortise")
