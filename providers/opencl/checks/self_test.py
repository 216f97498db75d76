"""Finds the variants and the optional features that a device gets wrong, since drivers have bugs.

A sound device builds one program, and one more for half arithmetic. Only after a failure are the
variants tried without any feature, and the features then one at a time.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import pyopencl as cl

from mortise.compiler import cache
from mortise.compiler.errors import DeviceFault
from mortise.compiler.lazy import LazyModule
from mortise.providers.opencl.checks.memory import are_checks_on, checking, remembered
from mortise.providers.opencl.driver.context import OpenCLContext
from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.driver.features import HALF_ARITHMETIC
from mortise.providers.opencl.kernels.configs import Config, TeamConfig
from mortise.providers.opencl.tuning.candidates import candidates
from mortise.providers.opencl.tuning.heuristics import default_rules
from mortise.providers.opencl.tuning.rules import Rule, fits

if TYPE_CHECKING:
    from mortise.providers.opencl.checks import isolation
else:
    isolation = LazyModule("mortise.providers.opencl.checks.isolation")

_RUN = "mortise.providers.opencl.checks.running:failures"
_ROUTINES = Rule("routine", TeamConfig())
"""Routines have no variants, so this one rule stands for them all."""
_OTHER_PRODUCTS = ("convolution", "int8 product", "int4 product")
"""One variant of each kernel tries these, since its variants share the code for their operands."""
_SOME_PRODUCT = {"rows": 128, "columns": 128, "length": 128, "outputs": 128 * 128, "strided": 1}
_ONLY_TUNED = {"rows": (0, 0)}
"""A condition that leaves all sizes to the later rules."""
_LONGEST_REASON = 300


class Check(NamedTuple):
    operation: str
    config: Config
    probe: str
    precision: str = "fp32"


_SIMPLEST = Check("map", TeamConfig(1), "map")


@dataclass(frozen=True)
class Verdict:
    variants: Mapping[str, str | None] = field(default_factory=dict)
    """By `label`, those that were tried, each with its failure if it had one."""
    features: Mapping[str, str | None] = field(default_factory=dict)
    """The same by the features' names."""
    failure: str | None = None
    """Why the device cannot be used at all."""

    @property
    def failures(self) -> list[str]:
        return [name for name, why in {**self.features, **self.variants}.items() if why]

    def applied_to(self, info: DeviceInfo) -> DeviceInfo:
        sound = tuple(x for x in info.features if not self.features.get(x.name))
        return replace(info, features=sound)

    def why_barred(self, operation: str, config: Config) -> str | None:
        why = any(self.variants.values()) and self.variants.get(label(operation, config))
        return f"{label(operation, config)} failed its self-test: {why}" if why else None


def label(operation: str, config: Config) -> str:
    if operation == _ROUTINES.operation:
        return operation
    numbers = " ".join(f"{name}={number}" for name, number in asdict(config).items())
    return f"{operation} {config.kernel} {numbers}"


_verdicts = WeakKeyDictionary[OpenCLContext, Verdict]()


def admit(context: OpenCLContext, own: Sequence[Rule] = ()) -> Verdict:
    """Take the features that fail out of the context's `info`. `own` has the caller's rules.

    Raises `DeviceFault` if the device is of no use.
    """
    if not are_checks_on():
        return Verdict()
    device = context.queue.device
    with checking:
        if context not in _verdicts:
            _verdicts[context] = verdict_on(device, context.info)
            context.info = _verdicts[context].applied_to(context.info)
        usual, info = _verdicts[context], context.info
    if usual.failure:
        raise DeviceFault(usual.failure)
    new = [x for x in own if label(x.operation, x.use) not in usual.variants]
    if not new:
        return usual
    # Sessions may be using the features already, so here only variants can be barred.
    more = _recalled(device, (info, new), lambda process: Verdict(_variants(process, info, new)))
    return replace(usual, variants={**usual.variants, **more.variants})


def verdict_on(device: cl.Device, info: DeviceInfo, *, afresh: bool = False) -> Verdict:
    """The verdict for the built-in rules. Raises `DeviceFault` if the test cannot be finished."""
    return _recalled(device, info, lambda process: _examine(process, info), afresh=afresh)


def _recalled(
    device: cl.Device,
    subject: object,
    examine: Callable[[isolation.DeviceProcess], Verdict],
    *,
    afresh: bool = False,
) -> Verdict:
    def find() -> dict[str, Any]:
        with isolation.DeviceProcess(device) as process:
            verdict = examine(process)
        if verdict.failures and not afresh:
            cache.tell(
                "warning",
                f"{device.name.strip()!r} failed its self-test, and will do without: "
                f"{'; '.join(verdict.failures)}. `mortise providers --check` gives the reasons",
            )
        return asdict(verdict)

    return Verdict(**remembered(("self-test", subject), find, afresh=afresh))


def _built_in(info: DeviceInfo) -> list[Rule]:
    """The default rules, after one for each kernel that only the tuner would choose here."""
    rules = default_rules(info)
    usual = {rule.use.kernel for rule in rules if rule.operation == "product"}
    tuned = {x.kernel: x for x in candidates("rapid", "product", _SOME_PRODUCT, info)}
    rare = (Rule("product", x, _ONLY_TUNED) for name, x in tuned.items() if name not in usual)
    return [*rare, *rules, _ROUTINES]


def _examine(process: isolation.DeviceProcess, info: DeviceInfo) -> Verdict:
    def failure(claimed: DeviceInfo, failed: Mapping[str, str | None]) -> str | None:
        checks = checks_for(claimed, _built_in(claimed), failed)
        try:
            found = zip(checks, process.call(_RUN, claimed, checks), strict=True)
        except isolation.Failed as error:
            return _brief(error)
        return next((f"{label(*check[:2])}: {why}" for check, why in found if why), None)

    features: dict[str, str | None] = {feature.name: None for feature in info.features}
    variants: dict[str, str | None] = {}
    if failure(info, variants):
        plain = replace(info, features=())
        (why,) = _outcomes(process, plain, [_SIMPLEST])
        if why:
            return Verdict(failure=f"{info.name!r} failed even the simplest self-test: {why}")
        variants = _variants(process, plain, _built_in(plain))
        for feature in info.features:
            more = replace(plain, features=(*plain.features, feature))
            features[feature.name] = failure(more, variants)
            plain = plain if features[feature.name] else more
        info = plain
    passed = (label(*check[:2]) for check in checks_for(info, _built_in(info), variants))
    return Verdict(dict.fromkeys(passed) | variants, features)


def _variants(
    process: isolation.DeviceProcess, info: DeviceInfo, rules: Sequence[Rule]
) -> dict[str, str | None]:
    """A variant that fails lets later rules be reached, and then theirs are tried too."""
    variants: dict[str, str | None] = {}
    done: set[Check] = set()
    while pending := [x for x in checks_for(info, rules, variants) if x not in done]:
        done.update(pending)
        for check, why in zip(pending, _outcomes(process, info, pending), strict=True):
            name = label(*check[:2])
            variants[name] = variants.get(name) or why
    return variants


def _outcomes(
    process: isolation.DeviceProcess, info: DeviceInfo, checks: Sequence[Check]
) -> list[str | None]:
    """Checks that fail as a whole, as in a crash, are halved until the cause is alone."""
    try:
        return list(process.call(_RUN, info, checks))
    except isolation.Failed as error:
        if not (half := len(checks) // 2):
            return [_brief(error)]
    return _outcomes(process, info, checks[:half]) + _outcomes(process, info, checks[half:])


def checks_for(
    info: DeviceInfo, rules: Sequence[Rule], failed: Mapping[str, str | None]
) -> list[Check]:
    """The checks of each variant that the rules would choose for some size."""
    checks, is_covered = [], set()
    products: dict[str, list[Config]] = {}
    for rule in rules:
        operation, config = rule.operation, rule.use
        is_usable = rule is _ROUTINES or fits(operation, config, info)
        if operation in is_covered or not is_usable or failed.get(label(operation, config)):
            continue
        checks.append(Check(operation, config, operation))
        if operation == "product" and rule.when is not _ONLY_TUNED:
            products.setdefault(config.kernel, []).append(config)
        if not rule.when and not config.limits:
            is_covered.add(operation)
    for configs in products.values():
        config = configs[-1]
        # Only the tiles of large products, which come first, multiply int4 weights as bytes.
        checks.append(Check("product", configs[0], "int4 product"))
        checks += [Check("product", config, probe) for probe in _OTHER_PRODUCTS]
        if HALF_ARITHMETIC in info.feature_names:
            checks.append(Check("product", config, "product", "fp16-arithmetic"))
    return list(dict.fromkeys(checks))


def _brief(error: Exception) -> str:
    """A build's log can fill pages, and pyopencl repeats itself before it."""
    text = re.sub(r"clBuildProgram failed.*Build on <.*?>: ", "", " ".join(str(error).split()))
    return text if len(text) <= _LONGEST_REASON else text[:_LONGEST_REASON] + "..."
