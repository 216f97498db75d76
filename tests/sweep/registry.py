"""What the family modules declare. An operator's name has its domain in front, if it has one."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

VALUES = "the results differ"
WE_REFUSE = "only we refuse"
THEY_REFUSE = "only onnxruntime refuses"


class Difference(NamedTuple):
    name: str
    operators: list[str]
    kinds: tuple[str, ...]
    applies: Callable
    reason: str
    within: float | None


class Declarations(NamedTuple):
    recipes: dict[str, Callable]
    differences: list[Difference]
    missing_features: dict[str, list[str]]


_declared = Declarations({}, [], {})


def qualified(domain, name):
    return f"{domain}.{name}" if domain else name


def recipe(*names, domain=""):
    def register(function):
        for name in names:
            assert qualified(domain, name) not in _declared.recipes, f"{name} has two recipes"
            _declared.recipes[qualified(domain, name)] = function
        return function

    return register


def known(name, operators, kinds, applies, reason, *, domain="", within=None):
    """Declare a difference of one kind, or of a tuple of kinds.

    `applies(case)` is a bool, or a mask that broadcasts to the first output and excuses only those
    elements. With `within`, an element is excused only if it is off by no more than that.
    """
    kinds = (kinds,) if isinstance(kinds, str) else kinds
    operators = [qualified(domain, operator) for operator in operators]
    _declared.differences.append(Difference(name, operators, kinds, applies, reason, within))


def lacks(operators, pattern, *, domain=""):
    """An error that matches means that onnxruntime lacks a feature, and is no refusal."""
    for operator in operators:
        _declared.missing_features.setdefault(qualified(domain, operator), []).append(pattern)


@cache
def declarations():
    families = importlib.import_module("tests.sweep.families")
    for module in pkgutil.iter_modules(families.__path__):
        importlib.import_module(f"{families.__name__}.{module.name}")
    return _declared


def operators_named(names):
    """A name is an operator's or a family's. No names at all stand for every operator."""
    recipes = declarations().recipes
    family = {name: function.__module__.rpartition(".")[2] for name, function in recipes.items()}
    if unknown := set(names) - {*family, *family.values()}:
        raise ValueError(f"there is no recipe or family for {', '.join(sorted(unknown))}")
    return sorted(name for name in recipes if not names or {name, family[name]} & set(names))
