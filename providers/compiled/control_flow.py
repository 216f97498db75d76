"""Lowers `If`, `Loop` and `Scan` to regions of the loop IR, for a provider that runs those itself.

`Unsupported` from here sends the node to the runtime, which calls its bodies one by one.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from mortise.compiler.compilation import attributed_to
from mortise.compiler.dtypes import BOOL, I32, I64
from mortise.compiler.errors import InvalidArgument, Unsupported
from mortise.compiler.ir.arithmetic import where
from mortise.compiler.ir.control_flow import iterations_of
from mortise.compiler.ir.movement import narrow, reshape, transpose
from mortise.compiler.ir.regions import Iterated, Untrimmed, branch, repeat
from mortise.compiler.ir.scalar import size_value
from mortise.compiler.ir.shape_tensors import NeedsData, read_sizes
from mortise.compiler.ir.tensor import Tensor, ancestry, from_weight, full, tabulate
from mortise.compiler.sizes import guards
from mortise.compiler.sizes.symbolic import Size, maximum
from mortise.ops.arguments import axis_of, scalar_of
from mortise.providers.graph import Graph, Node
from mortise.providers.lowering import lower

Values = Mapping[str, Tensor]

_UNLIMITED = 2**31 - 1
"""Exporters give such a trip count to a loop that only its condition ends."""


def is_region(node: Node) -> bool:
    return not node.domain and node.op_type in _LOWERINGS


def lower_region(node: Node, graph: Graph, values: Values) -> dict[str, Tensor | Untrimmed]:
    """The node's outputs by name. `graph` has to come from `with_inner_values`."""
    with attributed_to(str(node)):
        results = _LOWERINGS[node.op_type](node, graph, values)
    return {name: x for name, x in zip(node.outputs, results, strict=False) if name}


def taken_branch(node: Node, flag: Tensor) -> list[Node]:
    """For an `If`, the nodes that this run takes. Later runs are held to them by a guard."""
    if not guards.is_equal(flag.size, 1):
        raise InvalidArgument(f"{node}: the condition has the shape {guards.describe(flag.shape)}")
    return node.branch(not guards.is_equal(read_sizes(flag)[0], 0))


def _lower_body(body: Graph, graph: Graph, known: Values) -> list[Tensor]:
    values = dict(known)

    def value(name: str) -> Tensor:
        if name not in values:
            values[name] = from_weight(graph.constants[name])
        return values[name]

    pending = body.nodes[::-1]
    while pending:
        node = pending.pop()
        given = {name: value(name) for name in node.needs}
        if not is_region(node):
            values |= lower(node, given)
        elif (taken := _foreseen_branch(node, given)) is not None:
            pending += reversed(taken)
        else:
            for name, result in lower_region(node, graph, given).items():
                if isinstance(result, Untrimmed):
                    raise Unsupported(f"the shapes that {node} gives depend on data")
                values[name] = result
    return list(map(value, body.outputs))


def _foreseen_branch(node: Node, given: Values) -> list[Node] | None:
    if node.op_type == "If" and node.is_foreseeable:
        flag = given[node.inputs[0]]
        if not any(map(iterations_of, ancestry([flag]))):
            with suppress(NeedsData):
                return taken_branch(node, flag)
    return None


def _if(node: Node, graph: Graph, values: Values) -> list[Tensor]:
    def side(name: str) -> Callable[[], list[Tensor]]:
        return lambda: _lower_body(node.subgraphs[name], graph, values)[: len(node.outputs)]

    return branch(scalar_of(values[node.inputs[0]]), side("then_branch"), side("else_branch"))


def _loop(node: Node, graph: Graph, values: Values) -> list[Tensor | Untrimmed]:
    body, names = node.subgraphs["body"], (*node.inputs, "", "")
    trips, starts = (scalar_of(values[name]) if name else None for name in names[:2])
    initial = [values[name] for name in node.inputs[2:]]
    stacks = range(1 + len(initial), 1 + len(node.outputs))
    # Some exporters declare these two with the shape [1], and their bodies rely on it.
    declared = node.attributes["body"].input[:2]
    ones = [(1,) * len(value.type.tensor_type.shape.dim) for value in declared]
    steps = [_step_of(body, graph, n, x) for n, x in enumerate(initial)]
    states = [n for n, step in enumerate(steps) if step is None]

    def carried(count: Tensor, current: Sequence[Tensor]) -> list[Tensor]:
        """Those that only count, or never change, follow from the number of iterations."""
        rest = iter(current)
        return [
            next(rest) if step is None else x + count.cast(x.dtype) * step if step else x
            for x, step in zip(initial, steps, strict=True)
        ]

    def iterate(number: Size, current: Sequence[Tensor]) -> Iterated:
        count = tabulate((), lambda _: size_value(number))
        own = [reshape(count, ones[0]), full(ones[1], True, BOOL), *carried(count, current)]
        found = _lower_body(body, graph, {**values, **dict(zip(body.inputs, own, strict=False))})
        nexts = [found[1 + n] for n in states]
        return Iterated(nexts, [found[n] for n in stacks], scalar_of(found[0]))

    limit = full((), 2**63 - 1, I64) if trips is None else trips
    limit = limit if starts is None else where(starts, limit, 0)
    most = _known_limit(trips, starts)
    if most == 0:
        return [*initial, *(never_stacked(node, graph, n - 1) for n in stacks)]
    done = repeat(iterate, [initial[n] for n in states], limit, most, _name(node))
    return [*carried(done.iterations, done.states), *done.stacks]  # type: ignore[arg-type]


def _known_limit(trips: Tensor | None, starts: Tensor | None) -> Size | None:
    """The most iterations, unless only data can tell them or they are as good as unlimited."""
    with suppress(NeedsData):
        if starts is not None and not any(map(iterations_of, ancestry([starts]))):
            if guards.is_equal(read_sizes(starts)[0], 0):
                return 0
        elif starts is not None:
            return None
        if trips is not None:
            (most,) = read_sizes(trips)
            if guards.is_iterated(most):
                return maximum(most, 0)
            if guards.is_less(most, _UNLIMITED):
                return most if guards.is_less(0, most) else 0
    return None


def never_stacked(node: Node, graph: Graph, output: int) -> Tensor:
    """A loop's stacked output after no iteration."""
    shape = [n if isinstance(n, int) else 0 for n in node.body_output_shape(output + 1)]
    dtype = graph.types[node.subgraphs["body"].outputs[output + 1]].dtype
    assert dtype is not None
    return full((0, *shape), 0, dtype)


def _step_of(body: Graph, graph: Graph, number: int, first: Tensor) -> int | None:
    """What each iteration adds to a carried value, if that is a constant integer or nothing."""
    makers = {name: node for node in body.nodes for name in node.outputs if not node.domain}

    def source(name: str) -> str:
        while name in makers and makers[name].op_type == "Identity":
            name = makers[name].inputs[0]
        return name

    formal, result = body.inputs[2 + number], source(body.outputs[1 + number])
    if result == formal:
        return 0
    if result in makers and makers[result].op_type == "Add" and first.dtype in (I32, I64):
        for own, other in itertools.permutations(map(source, makers[result].inputs)):
            step = graph.constants.get(other)
            if own == formal and step and step.size == 1 and len(step.shape) <= first.rank:
                return int(step.array().item())
    return None


def _scan(node: Node, graph: Graph, values: Values) -> list[Tensor]:
    body, given = node.subgraphs["body"], [values[name] for name in node.inputs]
    states = len(given) - node.attributes["num_scan_inputs"]

    def each(kind: str) -> Iterator[tuple[int, int]]:
        """The axis of each scanned input or output, and whether it goes backwards."""
        lists = (node.attributes.get(f"scan_{kind}_{x}") for x in ("axes", "directions"))
        return zip(*(x or itertools.repeat(0) for x in lists), strict=False)

    sources = []
    for x, (axis, backward) in zip(given[states:], each("input"), strict=False):
        axis = axis_of(axis, x.rank)
        x = transpose(x, [axis, *(n for n in range(x.rank) if n != axis)])
        sources.append(_reversed(x) if backward else x)
    length = sources[0].shape[0]
    for x in sources:
        guards.require_equal(length, x.shape[0], "the lengths of the scanned inputs")

    def iterate(number: Size, current: Sequence[Tensor]) -> Iterated:
        own = [*current, *(reshape(narrow(x, 0, number, 1), x.shape[1:]) for x in sources)]
        found = _lower_body(body, graph, {**values, **dict(zip(body.inputs, own, strict=False))})
        return Iterated(found[:states], found[states : len(node.outputs)], full((), True, BOOL))

    limit = tabulate((), lambda _: size_value(length))
    done = repeat(iterate, given[:states], limit, length, _name(node))
    results = [x for x in (*done.states, *done.stacks) if isinstance(x, Tensor)]
    for n, (axis, backward) in zip(range(states, len(results)), each("output"), strict=False):
        x = _reversed(results[n]) if backward else results[n]
        order = list(range(1, x.rank))
        order.insert(axis_of(axis, x.rank), 0)
        results[n] = transpose(x, order)
    return results


def _reversed(x: Tensor) -> Tensor:
    return narrow(x, 0, x.shape[0] - 1, x.shape[0], -1)


def _name(node: Node) -> str:
    return next(filter(None, node.outputs))


_LOWERINGS: dict[str, Callable[[Node, Graph, Values], Sequence[Tensor | Untrimmed]]]
_LOWERINGS = {"If": _if, "Loop": _loop, "Scan": _scan}
