"""Rules as JSON: the tuner's results by device and driver, and a user's own heuristics.

Every later release has to read what this one writes, so a change of meaning needs a new version.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from mortise.compiler.errors import Fail, InvalidArgument, NoSuchFile
from mortise.providers.opencl.driver.devices import DeviceInfo
from mortise.providers.opencl.tuning.rules import OPERATIONS, Range, Rule

VERSION = 1
MODES = ("off", "rapid", "normal", "exhaustive")

_LARGEST_FILE = 16 << 20


class TuningResult(NamedTuple):
    rule: Rule
    mode: str
    """How thorough the search was."""


@contextmanager
def _document(path: Path, what: str) -> Iterator[dict[str, Any]]:
    """The file's content. Whatever the block finds wrong with it is reported with its name."""
    try:
        with path.open("rb") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
        content = json.loads(text)
        if content["version"] != VERSION:
            raise ValueError(f"it has version {content['version']!r}; this release reads {VERSION}")
        yield content
    except FileNotFoundError:
        raise NoSuchFile(f"there is no {what} {str(path)!r}") from None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InvalidArgument(
            f"the {what} {str(path)!r} cannot be used, and is left as it is: {cause}"
        ) from None


def _one_of(name: Any, known: Mapping[str, Any] | tuple[str, ...], what: str) -> str:
    if name not in known:
        raise ValueError(f"{name!r} is no {what}; there are {', '.join(known)}")
    return str(name)


def _range(value: Any) -> Range:
    low, high = value if isinstance(value, list) else (value, value)
    if type(low) is not int or not (high is None or (type(high) is int and high >= low)):
        raise ValueError(f"{value!r} is neither a whole number nor a range [least, most or null]")
    return low, math.inf if high is None else high


def _parse(entry: Mapping[str, Any]) -> Rule:
    operation = _one_of(entry["operation"], OPERATIONS, "operation")
    sizes, configs = OPERATIONS[operation]
    given = entry.get("when", {}).items()
    when = {_one_of(name, sizes, f"size of {operation}"): _range(value) for name, value in given}
    kernels, numbers = {config.kernel: config for config in configs}, dict(entry["use"])
    kernel = _one_of(numbers.pop("kernel"), kernels, f"kernel for {operation}")
    return Rule(operation, kernels[kernel](**numbers), when)


def entry_of(rule: Rule) -> dict[str, Any]:
    when = {
        name: low if low == high else [low, None if high == math.inf else high]
        for name, (low, high) in rule.when.items()
    }
    use = {"kernel": rule.use.kernel, **asdict(rule.use)}
    return {"operation": rule.operation, "when": when, "use": use}


def read_heuristics(path: Path, device: DeviceInfo) -> list[Rule]:
    with _document(path, "heuristics file") as content:
        rules = [(entry.get("vendor", "").lower(), _parse(entry)) for entry in content["rules"]]
    return [rule for vendor, rule in rules if vendor in device.vendor.lower()]


class TuningFile:
    def __init__(self, path: Path, device: DeviceInfo, precision: str) -> None:
        self.path = path
        self._key = {"device": device.name, "driver": device.driver, "precision": precision}

    def _sections(self) -> list[tuple[dict[str, Any], list[TuningResult]]]:
        with _document(self.path, "tuning file") as content:
            return [
                (
                    section | {name: section[name] for name in self._key},
                    [
                        TuningResult(_parse(e), _one_of(e["mode"], MODES, "mode"))
                        for e in section["rules"]
                    ],
                )
                for section in content["devices"]
            ]

    def _differences(self, section: Mapping[str, Any]) -> set[str]:
        return {name for name, value in self._key.items() if section[name] != value}

    def read(self) -> list[TuningResult]:
        """This driver's results, then as untuned, other drivers' for the same device."""
        own, borrowed = [], []
        for section, results in self._sections():
            if not self._differences(section):
                own += results
            elif self._differences(section) == {"driver"}:
                borrowed += [TuningResult(result.rule, "off") for result in results]
        return own + borrowed

    def add(self, result: TuningResult) -> None:
        """Put a result first. The file is read again, for what other processes have added."""
        sections = [section for section, _ in self._sections()] if self.path.exists() else []
        if all(map(self._differences, sections)):
            sections.append({**self._key, "rules": []})
        own = next(section for section in sections if not self._differences(section))
        new = entry_of(result.rule) | {"mode": result.mode}
        place = new["operation"], new["when"]
        own["rules"] = [new, *(e for e in own["rules"] if (e["operation"], e.get("when")) != place)]
        unfinished = self.path.with_name(f"{self.path.name}.{os.getpid()}.partial")
        try:
            unfinished.write_text(json.dumps({"version": VERSION, "devices": sections}, indent=1))
            unfinished.replace(self.path)
        except OSError as error:
            raise Fail(f"cannot write the tuning file {str(self.path)!r}: {error}") from None
        finally:
            unfinished.unlink(missing_ok=True)
