"""Lets nodes that each work out the same small tensor compute it once."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from mortise.compiler.ir.tensor import Map, Tensor, origin

_first: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


def shared(x: Tensor) -> Tensor:
    """The first map with this shape and body that was passed here and is still in use."""
    return _first.setdefault((x.shape, x.form.body), x) if isinstance(x.form, Map) else x


@contextmanager
def on_behalf_of(nodes: str) -> Iterator[None]:
    """Within the block, checks name these and not one node, so that all make the same check."""
    token = origin.set(nodes)
    try:
        yield
    finally:
        origin.reset(token)
