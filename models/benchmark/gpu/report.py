"""What the vendors' compilers make of the catalog's hot kernels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

from models import catalog, inputs
from models.benchmark.gpu.compilers import TARGETS, Compiled
from models.benchmark.gpu.planning import Launch, launches
from models.benchmark.tables import Table
from models.benchmark.track import Track
from mortise.providers.opencl.kernels.configs import TileConfig
from mortise.system import host

WEIGHED = ("resnet50", "vit")
_LARGE_BATCH = 32
_OTHERS = ("mobilenetv2", "minilm-8x128", "whisper-encoder")
_QUANTISED = ("minilm-int8", "resnet50-int8", "smollm2-int4")
HOT = 0.02
"""A hot kernel does at least this part of a workload's arithmetic."""


class Workload(NamedTuple):
    name: str
    batch: int | None = None

    def launches(self, target: str) -> list[Launch]:
        known = catalog.WORKLOADS[self.name]
        feeds = inputs.images(self.batch) if self.batch else known.feeds()
        return launches(catalog.fetch(known.model), feeds, TARGETS[target].device)


WORKLOADS = [
    *(Workload(name, batch) for name in WEIGHED for batch in (None, _LARGE_BATCH)),
    *map(Workload, _OTHERS + _QUANTISED),
]


class Kernel(NamedTuple):
    launch: Launch
    """The first that uses it."""
    weight: float
    """Its part of the workload's arithmetic."""
    compiled: Compiled

    @property
    def variant(self) -> str:
        config, operation = self.launch.config, self.launch.operation
        if not isinstance(config, TileConfig):
            return f"{operation}, {config.kernel}"
        kind = "int8 " * self.launch.multiplies_bytes
        return f"{kind}{operation} {config.rows}x{config.columns}"


@cache
def _compiled(target: str, source: str, group: int) -> Compiled:
    return TARGETS[target].compile(source, group)


_launches = cache(Workload.launches)


def kernels(workload: Workload, target: str, least: float = HOT) -> list[Kernel]:
    """Those that do at least this part of the workload's arithmetic."""
    planned = [launch for launch in _launches(workload, target) if launch.flops]
    first = {launch.source: launch for launch in reversed(planned)}
    flops: Counter[str] = Counter()
    for launch in planned:
        flops[launch.source] += launch.flops

    def compiled(source: str) -> Kernel:
        launch, weight = first[source], flops[source] / flops.total()
        return Kernel(launch, weight, _compiled(target, source, launch.config.group))

    with ThreadPoolExecutor(host.usable_cores()) as pool:
        return list(pool.map(compiled, [x for x, n in flops.items() if n >= least * flops.total()]))


def weighted_share(found: Iterable[Kernel]) -> float:
    """Of multiply-adds in the main loops."""
    pairs = [(kernel.weight, kernel.compiled.loop.share) for kernel in found]
    return sum(weight * share for weight, share in pairs) / sum(weight for weight, _ in pairs)


def _span(values: Sequence[float]) -> str:
    least, most = round(min(values)), round(max(values))
    return str(least) if least == most else f"{least} to {most}"


def compilers(track: Track) -> Table:
    workloads = [workload for workload in WORKLOADS if track.wants(workload.name)]
    table = Table(
        "What GPU compilers report",
        "These figures come from compilers, and are not timings. Each workload is planned for a "
        f"described GPU, and each kernel that does at least {HOT:.0%} of its arithmetic is "
        "compiled: by clang 19 and `ptxas` for sm_90, although NVIDIA's own driver has another "
        "front end; by clang 19 for AMD; and by `ocloc` for Intel, where a work-item's registers "
        "follow from the SIMD width. The last column is the share of multiply-adds among the "
        "main loop's instructions, each counted once. On gfx90a one of them does two. Of "
        "integer products, only those of four bytes at once are counted in full. The "
        f"workloads are {', '.join(dict.fromkeys(x.name for x in workloads))}, with "
        f"{' and '.join(WEIGHED)} also at batch {_LARGE_BATCH}.",
    )
    for target in TARGETS:
        variants: dict[str, dict[str, Compiled]] = {}
        for kernel in (x for workload in workloads for x in kernels(workload, target)):
            variants.setdefault(kernel.variant, {})[kernel.launch.source] = kernel.compiled
        for variant, by_source in sorted(variants.items()):
            own = by_source.values()
            table.rows.append(
                {
                    "target": target,
                    "variant": variant,
                    "kernels": len(own),
                    "registers": _span([x.registers for x in own]),
                    "spilled bytes": max(x.spilled for x in own),
                    "% occupancy": _span([100 * x.occupancy for x in own]),
                    "% multiply-adds": _span([100 * x.loop.share for x in own]),
                }
            )
    for workload in workloads:
        if workload.name in WEIGHED and not workload.batch:
            share = weighted_share(kernels(workload, "sm_90", 0))
            table.findings.append(
                f"On sm_90, {workload.name} at batch 1 makes "
                f"{len(_launches(workload, 'sm_90'))} launches. Weighted by their arithmetic, "
                f"their main loops are {share:.1%} multiply-adds."
            )
    return table
