"""`mortise run`."""

import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from mortise.cli.shared import inputs, options
from mortise.cli.shared.display import say, show_table
from mortise.cli.shared.values import tensors_in
from mortise.compiler.dtypes import Array

_SHOWN_VALUES = 4


def run(
    model: options.Model,
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Save the outputs in this file.")
    ] = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    no_fallback: options.NoFallback = False,
) -> None:
    """Run a model once, and show which provider ran its nodes and the start of each output.

    \b
    Examples:
      mortise run resnet50.onnx -i image.npy --save logits.npz
      mortise run minilm.onnx -d batch_size=8 -d sequence_length=128
      mortise run vit.onnx -p opencl,simd -o device=gpu:0 --no-fallback
    """
    requests = options.provider_requests(providers, provider_options)
    session = options.open_session(
        model, requests, threads, no_fallback=no_fallback, is_cached=True
    )
    results = inputs.first_run(session, inputs.gather_feeds(session, files, dimensions))
    pairs = zip(session.get_outputs(), results, strict=True)
    arrays = {name: array for y, result in pairs for name, array in tensors_in(y.name, result)}
    say(f"{session.get_placement()}\n")
    rows = [(name, x.dtype, list(x.shape), _first_values(x)) for name, x in arrays.items()]
    show_table(["output", "type", "shape", "first values"], rows, labels=4)
    if save is not None:
        _save(save, arrays)


def _first_values(array: Array) -> str:
    first = array.flat[:_SHOWN_VALUES].tolist()
    shown = [f"{value:.6g}" if isinstance(value, float) else repr(value) for value in first]
    return " ".join(shown + ["..."] * (array.size > _SHOWN_VALUES))


def _save(path: Path, arrays: dict[str, Array]) -> None:
    # Not `np.savez`, which takes names as keywords and so cannot save an output called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _portable(array), allow_pickle=False)


def _portable(array: Array) -> Array:
    """The .npy format has neither string objects nor types such as bfloat16 and int4."""
    if array.dtype.hasobject:
        return array.astype(str)
    if array.dtype.isbuiltin == 2:
        return array.astype(np.float32 if "float" in array.dtype.name else np.int8)
    return array
