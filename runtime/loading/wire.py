"""Parses a model so that its initializers' bytes go straight from the file to their arrays.

protobuf would copy them three times: with the file, into the message, and out of it again.
"""

import io
from collections.abc import Iterator
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


def parse_model(file: BinaryIO) -> tuple[onnx.ModelProto, list[bytes | None]]:
    """The model, and the `raw_data` that was kept out of each of its graph's initializers."""
    model = onnx.ModelProto()
    payloads: list[bytes | None] = []
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    for graph_end in _merge_except(model, model.GRAPH_FIELD_NUMBER, file, size):
        graph = model.graph
        graph.SetInParent()
        for tensor_end in _merge_except(graph, graph.INITIALIZER_FIELD_NUMBER, file, graph_end):
            tensor = graph.initializer.add()
            payloads.append(None)
            for data_end in _merge_except(tensor, tensor.RAW_DATA_FIELD_NUMBER, file, tensor_end):
                payloads[-1] = file.read(data_end - file.tell())
    _mend_text(model)
    return model, payloads


def _mend_text(message: Message) -> None:
    """Names in a local encoding, which onnxruntime accepts, come as bytes. Escape them."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for part in [value] if isinstance(value, Message) else value:
                _mend_text(part)
        elif field.type == field.TYPE_STRING and not isinstance(value, str):
            if isinstance(value, bytes):
                setattr(message, field.name, _text(value))
            elif bytes in map(type, value):
                value[:] = list(map(_text, value))


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _merge_except(message: Message, number: int, file: BinaryIO, end: int) -> Iterator[int]:
    """Merge the fields up to `end`. The caller reads each one of that number, up to its end."""
    while (start := file.tell()) < end:
        found, kind = divmod(_varint(file), 8)
        if kind == _VARINT:
            _varint(file)
        length = _varint(file) if kind == _DELIMITED else _FIXED_BYTES.get(kind, 0)
        stop = file.tell() + length
        if stop > end:
            raise DecodeError("a field is longer than its message")
        if (found, kind) == (number, _DELIMITED):
            yield stop
        else:
            file.seek(start)
            message.MergeFromString(file.read(stop - start))


def _varint(file: BinaryIO) -> int:
    value = 0
    for place in range(_LONGEST_VARINT):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << 7 * place
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number does not end")
