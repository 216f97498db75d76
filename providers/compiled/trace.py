"""Lowers nodes to the loop IR for one run's inputs, with symbols in place of their sizes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mortise.compiler import progress, pseudo_inputs
from mortise.compiler.compilation import Compilation, current
from mortise.compiler.dtypes import Array
from mortise.compiler.errors import Declined, Unsupported
from mortise.compiler.ir.emptiness import unsafe_lengths
from mortise.compiler.ir.regions import Untrimmed
from mortise.compiler.ir.shape_tensors import NeedsData
from mortise.compiler.ir.tensor import Constant, Input, Tensor, from_weight, tabulate
from mortise.compiler.sizes.bounds import IndexOverflow
from mortise.compiler.sizes.guard_set import GuardSet, Relaxation
from mortise.compiler.sizes.guards import is_equal, is_less, pin
from mortise.compiler.sizes.limits import require_feasible
from mortise.compiler.sizes.symbolic import MaybeZero, Size, all_atoms, maximum, product
from mortise.providers.compiled.control_flow import is_region, lower_region, taken_branch
from mortise.providers.compiled.trimming import Trim
from mortise.providers.compiled.variant import ComputedShape, Element, ParentShapes, RunInputs
from mortise.providers.failures import decline
from mortise.providers.graph import Graph, Node
from mortise.providers.lowering import lower
from mortise.providers.run_state import raise_if_cancelled

_MOST_ATTEMPTS = 4

_NARROW, _MANY_ROWS = 8, 2048
"""An input with at least this many rows, each shorter than that, is compiled for their length."""

_FEW_CHANNELS, _MANY_PIXELS = 4, 12_000
"""The same for an inner axis, such as an image's colours. A KV cache has fewer for each token."""


@dataclass
class Trace:
    compilation: Compilation
    elements: dict[Element, Size]
    """The input elements that decided shapes. They follow the dimensions among the shape hints."""
    inputs: list[Tensor]
    values: dict[Hashable, Tensor] = field(default_factory=dict)
    waiting: list[Node] = field(default_factory=list)
    """The nodes that need data first, and all that depend on them."""


@dataclass(frozen=True)
class Tracer:
    graph: Graph
    nodes: Sequence[Node]
    names: Sequence[Hashable]
    given: RunInputs
    parent_shapes: ParentShapes
    nesting_limit: int

    def relaxed(self, relaxation: Relaxation) -> Trace | None:
        """A trace with as few guards against empty tensors as are safe, if there is one."""
        for _ in range(_MOST_ATTEMPTS):
            try:
                result = _trace(self, GuardSet(relaxation))
            except Declined:  # The usual trace tells whether inputs are wrong.
                return None
            guards = result.compilation.guards
            unsafe = unsafe_lengths(result.values.values()) if relaxation.zeros else set()
            atoms = {x for length in unsafe for x in all_atoms(length) if isinstance(x, MaybeZero)}
            nonzero = {*relaxation.nonzero, *unsafe, *(guards.labels[x.operands[0]] for x in atoms)}
            if nonzero == relaxation.nonzero:
                return result
            relaxation = replace(relaxation, nonzero=frozenset(nonzero))
        return None

    def usual(self) -> Trace:
        return _trace(self, GuardSet())


def _trace(tracer: Tracer, guards: GuardSet) -> Trace:
    graph, names, arrays = tracer.graph, tracer.names, tracer.given.values
    parent_shapes = tracer.parent_shapes
    elements: dict[Element, Size] = {}
    with Compilation(guards).active():
        shapes = _input_shapes(graph, names, arrays, guards)

    def read_input(number: int, position: tuple[int, ...]) -> Size:
        if (number, position) not in elements:
            label = pseudo_inputs.LABELS.get(number) or f"{names[number]}{list(position) or ''}"
            value = tracer.given.element(number, position)
            elements[number, position] = guards.add_shape_hint(value, label)
        return guards.simplified(elements[number, position])

    # A symbol that turns out to be a constant, or another symbol, leaves formulas that look
    # different but are equal. Lowering again without it gives simpler code.
    for _ in range(_MOST_ATTEMPTS):
        solved = guards.solved_count
        result = Trace(Compilation(guards, read_input, tracer.nesting_limit), elements, [])
        with result.compilation.active():
            for number, (name, array) in enumerate(zip(names, arrays, strict=True)):
                shape = [guards.simplified(length) for length in shapes[number]]
                is_part = name in parent_shapes
                padded = (shape[0], *parent_shapes[name][1:]) if is_part else shape
                whole = Tensor(padded, array.dtype, Input(number))
                result.inputs.append(whole)
                result.values[name] = tabulate(shape, whole.__getitem__) if is_part else whole
            _lower_all(graph, tracer.nodes, result)
        if guards.solved_count == solved:
            break
    return result


def _input_shapes(
    graph: Graph, names: Sequence[Hashable], arrays: Sequence[Array], guards: GuardSet
) -> list[list[Size]]:
    shapes: list[list[Size]] = []
    named: dict[tuple[str, int], Size] = {}
    for name, array in zip(names, arrays, strict=True):
        declared = graph.types[name].shape if isinstance(name, str) else None
        if declared is None or len(declared) != array.ndim:
            declared = (None,) * array.ndim
        shapes.append([])
        for axis, length in zip(declared, array.shape, strict=True):
            label = f"{name}.shape[{len(shapes[-1])}]"
            size = guards.add_shape_hint(length, label, pinned=axis == length)
            shapes[-1].append(size)
            # Dimensions with one name may differ, but guarding on equality saves lowering twice.
            if isinstance(axis, str) and axis.isidentifier():
                is_equal(named.setdefault((axis, length), size), size)
        if len(array.shape) > 1 and all(array.shape) and not guards.relaxation.choices:
            _pin_if_narrow(shapes[-1], guards)
    return shapes


def _pin_if_narrow(shape: Sequence[Size], guards: GuardSet) -> None:
    """Kernels take an unknown axis to be long, and would leave most of each vector idle."""
    length, rows = shape[-1], product(shape[:-1])
    if not isinstance(length, int) and is_less(maximum(length - _NARROW, _MANY_ROWS - 1 - rows), 0):
        guards.choices.append(pin(length))
    for length in shape[1:-1]:
        now = guards.hint(length)
        is_large = guards.hint(product(shape)) >= now * _MANY_PIXELS
        if not isinstance(length, int) and 1 < now <= _FEW_CHANNELS and is_large:
            guards.choices.append(pin(length))


def _lower_all(graph: Graph, nodes: Sequence[Node], result: Trace) -> None:
    values = result.values
    computed: dict[Hashable, dict[int, Tensor]] = {}
    for key, tensor in values.items():
        if isinstance(key, ComputedShape):
            computed.setdefault(key.node, {})[key.read] = tensor
    pending = list(reversed(nodes))
    while pending:
        raise_if_cancelled()
        progress.report("lowering node", max(len(nodes) - len(pending), 0), len(nodes))
        node = pending.pop()
        is_branching = (node.domain, node.op_type) == ("", "If") and node.is_foreseeable
        needs = node.inputs if is_branching else node.needs
        for name in needs:
            if name in graph.constants and name not in values:
                values[name] = from_weight(graph.constants[name])
        if any(name not in values for name in needs):
            result.waiting.append(node)
            continue
        given = computed.get(node.identity, {}) if computed else {}
        compilation = result.compilation.for_node(given)
        try:
            with compilation.active():
                if is_branching:
                    pending += reversed(taken_branch(node, values[needs[0]]))
                elif is_region(node):
                    _lower_region(node, graph, result, given)
                else:
                    values.update(lower(node, {name: values[name] for name in needs}).items())
        except NeedsData as need:
            for read, tensor in {**compilation.kept, need.read: need.tensor}.items():
                values[ComputedShape(node.identity, read)] = tensor
            result.waiting.append(node)
        except IndexOverflow:  # The stage retries with a lower nesting limit.
            raise
        except Exception as error:
            decline(error, node)
            raise


def _lower_region(node: Node, graph: Graph, result: Trace, given: Mapping[int, Tensor]) -> None:
    values = result.values
    needed = {name: values[name] for name in node.needs}
    try:
        with current().for_node({}).active():
            trimmed = node.lower(graph, given) if isinstance(node, Trim) else None
            found = trimmed or lower_region(node, graph, needed)
    except NeedsData:
        if all(isinstance(x.form, Input | Constant) for x in needed.values()):
            raise Unsupported("a shape within it depends on data") from None
        result.waiting.append(node)  # The next stage can read all that the node is given.
        return
    tensors = {name: x for name, x in found.items() if isinstance(x, Tensor)}
    for tensor in tensors.values():
        require_feasible(tensor.shape)
    values.update(tensors.items())
    if untrimmed := {name: x for name, x in found.items() if isinstance(x, Untrimmed)}:
        trim, handed = Trim.of(node, untrimmed)
        values.update((ComputedShape(trim.identity, number), x) for number, x in enumerate(handed))
        result.waiting.append(trim)
