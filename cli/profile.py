"""`mortise profile`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated

import typer

from mortise.cli.shared import inputs, options
from mortise.cli.shared.display import milliseconds, say, show_json, show_table, working
from mortise.cli.shared.kernels import KernelTiming, seconds_outside, time_kernels
from mortise.providers import registry
from mortise.system import host

_NAME_LENGTH = 24
"""Exporters name a node by its whole path, whose end tells most."""


@dataclass(frozen=True)
class _Peaks:
    threads: int
    flops_per_second: float
    bytes_per_second: float


def profile(
    model: options.Model,
    files: inputs.InputFiles = None,
    dimensions: inputs.Dimensions = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    no_fallback: options.NoFallback = False,
    runs: Annotated[int, typer.Option(min=1, help="Report the median of this many runs.")] = 10,
    top: Annotated[
        int, typer.Option(min=0, help="Show this many of the slowest kernels; 0 shows all.")
    ] = 20,
    names: Annotated[bool, typer.Option("--names", help="Name every node of a kernel.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show each kernel's time, GFLOP/s and GB/s, and compare them with this machine's peak.

    \b
    Examples:
      mortise profile resnet50.onnx
      mortise profile minilm.onnx -d batch_size=8 -d sequence_length=128 --top 0 --names
      mortise profile vit.onnx -p opencl --json
    """
    requests = options.provider_requests(providers, provider_options)
    session = options.open_session(model, requests, threads, no_fallback=no_fallback)
    feeds = inputs.gather_feeds(session, files, dimensions)
    inputs.first_run(session, feeds)
    kernels = time_kernels(session, feeds, runs)
    outside, peaks = seconds_outside(kernels, session, feeds, runs), None
    if any(kernel.provider == registry.SIMD for kernel in kernels):
        peaks = _simd_peaks(session.get_provider_options()[registry.SIMD].get("isa"), threads)
    if as_json:
        report = {"simd_peaks": peaks and asdict(peaks), "kernels": list(map(asdict, kernels))}
        show_json(report | {"seconds_outside_kernels": outside})
    elif not kernels:
        say("No kernel ran: the model's outputs are constants, or its inputs.")
    else:
        _show(kernels, outside, peaks, top, names)


def _simd_peaks(isa: str | None, threads: int) -> _Peaks:
    from mortise.providers.simd.peak import memory_bandwidth, multiply_add_peak

    count = min(threads or host.usable_cores(), host.usable_cores())
    with working("measuring the machine"):
        return _Peaks(count, multiply_add_peak(isa, count), memory_bandwidth(count))


def _show(
    kernels: Sequence[KernelTiming], outside: float, peaks: _Peaks | None, top: int, names: bool
) -> None:
    total = sum(kernel.seconds for kernel in kernels)
    figures = ["calls", "ms", "% time", "GFLOP/s", "% peak", "GB/s"]
    shown = sorted(kernels, key=lambda kernel: -kernel.seconds)[:top] if top else kernels
    labels = [(_label(k.provider, k.launch or k.kernel), _nodes(k.nodes, names)) for k in shown]
    rows = [(*x, *_figures([k], total, peaks)) for x, k in zip(labels, shown, strict=True)]
    show_table(["kernel", "nodes", *figures], rows, labels=2)
    if len(shown) < len(kernels):
        say(f"... and {len(kernels) - len(shown)} more; --top 0 shows all")

    kinds: dict[str, list[KernelTiming]] = defaultdict(list)
    for kernel in kernels:
        kinds[_label(kernel.provider, kernel.kernel)].append(kernel)
    groups = sorted(kinds.items(), key=lambda pair: -sum(kernel.seconds for kernel in pair[1]))
    say()
    sums = [(kind, *_figures(group, total, peaks)) for kind, group in [*groups, ("all", kernels)]]
    show_table(["by kind", *figures], sums)
    say(f"\nA run spends another {milliseconds(outside)} ms outside kernels.")
    if peaks:
        say(
            f"On {peaks.threads} threads this CPU multiplies and adds fp32 at "
            f"{peaks.flops_per_second / 1e9:.0f} GFLOP/s, and reads main memory at "
            f"{peaks.bytes_per_second / 1e9:.1f} GB/s."
        )


def _label(provider: str, kernel: str) -> str:
    return f"{options.short_name(provider)} {kernel}"


def _nodes(nodes: Sequence[str], names: bool) -> str:
    """In short: the operators, and the name of the first node."""
    if names or not nodes:
        return ", ".join(nodes) or "(a copy)"
    operators = dict.fromkeys(node.partition(" ")[0] for node in nodes)
    name = nodes[0].partition(" ")[2][1:-1]
    return f"{'+'.join(operators)} {'...' * (len(name) > _NAME_LENGTH)}{name[-_NAME_LENGTH:]}"


def _figures(kernels: Sequence[KernelTiming], total: float, peaks: _Peaks | None) -> list[object]:
    seconds = sum(kernel.seconds for kernel in kernels)
    flops = sum(kernel.flops for kernel in kernels) / seconds if seconds else 0
    traffic = sum(kernel.nbytes for kernel in kernels) / seconds if seconds else 0
    on_simd = all(kernel.provider == registry.SIMD for kernel in kernels)
    return [
        sum(kernel.calls for kernel in kernels),
        milliseconds(seconds),
        f"{100 * seconds / total:.1f}" if total else "-",
        f"{flops / 1e9:.1f}" if flops else "-",
        f"{100 * flops / peaks.flops_per_second:.0f}" if flops and peaks and on_simd else "-",
        f"{traffic / 1e9:.1f}" if traffic else "-",
    ]
