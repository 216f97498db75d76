"""Where a session's model came from, so that it can be loaded again, here or elsewhere."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from mortise.compiler.errors import Fail
from mortise.compiler.lazy import LazyModule
from mortise.runtime.loading.source import Source, is_ort_format

if TYPE_CHECKING:
    import onnx
else:
    onnx = LazyModule("onnx")


class Origin:
    """Pickled, it carries the model along, unless that is too large for one protobuf."""

    def __init__(self, source: Source) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self._source = Path(os.fspath(source)).absolute() if is_path else source  # type: ignore[arg-type]
        self._stamp = self._current_stamp()

    def source(self) -> Source:
        if self._current_stamp() != self._stamp:
            raise Fail(f"the model {str(self._source)!r} has changed or gone since it was loaded")
        return self._source

    def __reduce__(self) -> tuple[object, ...]:
        source = self.source()
        return Origin, (_whole(source) if isinstance(source, Path) else source,)

    def _current_stamp(self) -> tuple[int, int] | None:
        if not isinstance(self._source, Path) or not os.path.exists(self._source):
            return None
        status = self._source.stat()
        return status.st_size, status.st_mtime_ns


def _whole(path: Path) -> bytes | Path:
    with path.open("rb") as file:
        if is_ort_format(file.read(8)):
            return path.read_bytes()
    model = onnx.load(path, "protobuf", load_external_data=False)
    tensors = filter(onnx.external_data_helper.uses_external_data, model.graph.initializer)
    files = {onnx.external_data_helper.ExternalDataInfo(tensor).location for tensor in tensors}
    nbytes = sum((path.parent / name).stat().st_size for name in (path.name, *files))
    if nbytes >= onnx.checker.MAXIMUM_PROTOBUF:
        return path
    before = model.ByteSize()
    onnx.load_external_data_for_model(model, str(path.parent))
    # The file's own bytes, where they suffice, still find its compiled model.
    return (
        path.read_bytes() if not files and model.ByteSize() == before else model.SerializeToString()
    )
