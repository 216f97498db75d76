"""Turns a model's stored tensors into arrays. External data is mapped, not read."""

import math
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mortise.compiler.dtypes import COMPUTABLE, Array
from mortise.compiler.errors import InvalidGraph, NoSuchFile, Unsupported
from mortise.runtime.loading.locations import Stamp, locate, stamp_of

_LEAST_MAPPED_BYTES = 1 << 20
"""A mapping holds a file descriptor, and some models have a file for each of their tensors."""


@dataclass(frozen=True)
class ExternalData:
    """What the caller supplies in place of the files beside the model. It must not change."""

    folder: str = ""
    arrays: Mapping[str, Array] = field(default_factory=dict)
    """By the name of the tensor."""
    files: Mapping[str, Array] = field(default_factory=dict)
    """Their bytes, by the location that the model gives."""


class TensorReader:
    def __init__(self, model_path: Path | None, supplied: ExternalData | None = None) -> None:
        self._model_path = model_path
        self._supplied = supplied or ExternalData()
        self._files: dict[str, memoryview] = {}
        self.stamps: dict[str, Stamp] = {}
        """Of the files that have been read, by the location that the model gives."""

    def read(self, tensor: onnx.TensorProto, payload: bytes | None = None) -> Array:
        """Read-only, aligned and row-major. `payload` stands for the tensor's `raw_data`."""
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a length is negative")
            external = tensor.data_location == onnx.TensorProto.EXTERNAL
            if external and tensor.name in self._supplied.arrays:
                array = _checked(tensor, self._supplied.arrays[tensor.name])
            else:
                data = self._mapped(tensor) if external else payload
                array = numpy_helper.to_array(tensor) if data is None else _decoded(tensor, data)
        except (ValueError, TypeError, KeyError) as error:
            raise InvalidGraph(
                f"the data of {tensor.name!r} does not suit its type and its shape "
                f"{list(tensor.dims)}: {error}"
            ) from None
        array = np.require(array, requirements=["C", "A"])
        array.flags.writeable = False
        return array

    def read_sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        try:
            if np.any(indices < 0):
                raise IndexError("an index is negative")
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
            dense.flat[flat] = values
        except (ValueError, IndexError, TypeError) as error:
            raise InvalidGraph(f"the sparse tensor {tensor.values.name!r}: {error}") from None
        except MemoryError as error:
            raise Unsupported(f"the sparse tensor {tensor.values.name!r}: {error}") from None
        dense.flags.writeable = False
        return dense

    def _mapped(self, tensor: onnx.TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        file = self._file(location, tensor.name)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        needed = math.prod(tensor.dims) * dtype.itemsize if dtype in COMPUTABLE else None
        length = int(entries.get("length", 0)) or (len(file) - offset if needed is None else needed)
        if min(offset, length) < 0 or offset + length > len(file):
            raise InvalidGraph(
                f"{tensor.name!r} lies at bytes {offset:,} to {offset + length:,} of {location!r}, "
                f"which has only {len(file):,}; was the file cut short?"
            )
        return file[offset : offset + length]

    def _file(self, location: str, name: str) -> memoryview:
        if location in self._files:
            return self._files[location]
        if (supplied := self._supplied.files.get(os.path.normpath(location))) is not None:
            self._files[location] = supplied.data
        else:
            path = locate(location, name, self._model_path, self._supplied.folder)
            try:
                self.stamps[location] = stamp = stamp_of(path)
                if not path.is_file():  # Opening a pipe would wait for ever.
                    raise InvalidGraph(f"the data of {name!r} is in no plain file: {location!r}")
                with path.open("rb") as file:
                    mapping = partial(mmap.mmap, file.fileno(), 0, access=mmap.ACCESS_READ)
                    pages = file.read() if stamp.nbytes < _LEAST_MAPPED_BYTES else mapping()
            except OSError as error:
                raise NoSuchFile(
                    f"cannot read {str(path)!r}, which holds the data of {name!r}: {error.strerror}"
                ) from None
            self._files[location] = memoryview(pages)
        return self._files[location]


def _checked(tensor: onnx.TensorProto, array: Array) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if (array.dtype, array.shape) != (dtype, tuple(tensor.dims)):
        raise ValueError(f"{array.dtype} {list(array.shape)} was added for it")
    return array.view()


def _decoded(tensor: onnx.TensorProto, data: bytes | memoryview) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if dtype in COMPUTABLE:
        return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))
    packed = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
    return numpy_helper.to_array(packed)
