"""Models whose weights come from a seed, in the graphs that their usual exporters write."""

from importlib import import_module
from pathlib import Path

from models.recipes import Recipe


def recipe_of(module: str, function: str) -> Recipe:
    """The module is imported only to write the model, because it may need torch."""

    def recipe(target: Path) -> None:
        getattr(import_module(f"{__name__}.{module}"), function)(target)

    return recipe
