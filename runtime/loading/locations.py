"""Finds the files that hold a model's data, and notices when a file has changed."""

import os
from pathlib import Path
from typing import NamedTuple

from mortise.compiler.errors import InvalidGraph, NoSuchFile
from mortise.system import host


class Stamp(NamedTuple):
    device: int
    inode: int
    nbytes: int
    modified_ns: int
    changed_ns: int


def stamp_of(file: Path | int) -> Stamp:
    x = os.stat(file)
    return Stamp(x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, host.change_time_ns(file, x))


def locate(location: str, name: str, model_path: Path | None, data_folder: str) -> Path:
    """The file at the location that the tensor `name` gives."""
    if data_folder:
        folders = [Path(data_folder).resolve()]
    elif model_path is not None:
        # Download caches make the model and its data links into one folder of blobs.
        folders = [model_path.parent.resolve(), model_path.resolve().parent]
    else:
        raise NoSuchFile(
            f"the data of {name!r} is in the file {location!r}; open the model by its path, "
            "not as bytes, or name the folder in the config entry "
            "session.model_external_initializers_file_folder_path"
        )
    path = Path(os.path.realpath(folders[0] / location))
    if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
        raise InvalidGraph(f"the data of {name!r} lies outside the model's folder: {location!r}")
    return path
