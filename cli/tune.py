"""`mortise tune`."""

from pathlib import Path
from typing import Annotated

import typer

from mortise.cli.shared import inputs, options
from mortise.cli.shared.display import say
from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.providers import registry


def tune(
    model: options.Model,
    tuning_file: Annotated[
        Path, typer.Option("--file", "-f", help="Create this file, or add the results to it.")
    ] = Path("mortise-tuning.json"),
    mode: Annotated[
        str, typer.Option("--mode", "-m", help="The search: rapid, normal or exhaustive.")
    ] = "normal",
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    provider_options: options.ProviderOptions = None,
) -> None:
    """Time variants of a model's OpenCL kernels on this device, and save the fastest choices.

    \b
    Examples:
      mortise tune resnet50.onnx
      mortise tune minilm.onnx -d batch_size=8 -d sequence_length=128 -m rapid -o device=gpu:1
    """
    if mode == "off":
        raise InvalidArgument("--mode has to be rapid, normal or exhaustive")
    ((name, given),) = options.provider_requests([registry.OPENCL], provider_options)
    tuning = {**given, "tuning": mode, "tuning_file": tuning_file}
    session = options.open_session(model, [(name, tuning)])
    inputs.run_explained(session, inputs.gather_feeds(session, files, dimensions))
    if not tuning_file.exists():
        raise Unsupported(f"{model} has no OpenCL kernel that can be tuned")
    say(f"Saved the results. To use them, give OpenCL the option tuning_file={tuning_file}")
