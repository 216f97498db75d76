"""A loaded model: its graph, and its inputs and outputs."""

from collections import Counter
from dataclasses import dataclass

import onnx

from mortise.compiler.errors import InvalidGraph, Unsupported
from mortise.providers import Graph, ValueType, Weight
from mortise.runtime.loading.functions import inline_functions
from mortise.runtime.loading.graphs import GraphBuilder, declared_type, plain_domain
from mortise.runtime.loading.locations import Stamp
from mortise.runtime.loading.metadata import Metadata
from mortise.runtime.loading.names import separate_scopes
from mortise.runtime.loading.source import NeedsOnnxruntime, Source, read_model
from mortise.runtime.loading.tensors import ExternalData, TensorReader

_FIRST_IR_WITH_DEFAULTS = 4
"""Before it, every initializer had to be listed as an input, and none could be overridden."""


@dataclass
class Model:
    graph: Graph
    inputs: dict[str, ValueType]
    """As declared; so are the outputs."""
    outputs: dict[str, ValueType]
    defaults: dict[str, Weight]
    """For the inputs that a caller may leave out."""
    opsets: dict[str, int]
    metadata: Metadata
    data_files: dict[str, Stamp]
    """As they were when they were read, by the location that the model gives."""


def load(source: Source, external: ExternalData | None = None) -> Model:
    proto, payloads, path = read_model(source)
    opsets = _opsets(proto)
    for value in (*proto.graph.input, *proto.graph.output):
        if value.type.HasField("sparse_tensor_type"):
            raise NeedsOnnxruntime(f"the model's {value.name!r} is a sparse tensor")
    reader = TensorReader(path, external)
    builder = GraphBuilder(opsets, reader)
    constants = builder.take_initializers(proto.graph, payloads)
    if proto.functions:
        inline_functions(proto, constants)
    separate_scopes(proto.graph, constants)
    inputs = {value.name: declared_type(value) for value in proto.graph.input}
    defaults = {}
    if proto.ir_version >= _FIRST_IR_WITH_DEFAULTS:
        defaults = {name: constants.pop(name) for name in inputs if name in constants}
    inputs = {name: known for name, known in inputs.items() if name not in constants}
    graph = builder.build(proto.graph, constants)
    _name_apart(graph)
    for name in graph.inputs[len(inputs) :]:
        user = next((node for node in graph.nodes if name in node.needs), "the model's output")
        raise InvalidGraph(f"{user} needs {name!r}, which no input, initializer or node provides")
    for name, known in inputs.items():
        if not known.is_known:
            raise InvalidGraph(f"the input {name!r} has no type")
    metadata = Metadata(
        proto.producer_name,
        proto.graph.name,
        proto.graph.doc_string,
        proto.domain,
        proto.doc_string,
        proto.model_version,
        {entry.key: entry.value for entry in proto.metadata_props},
    )
    outputs = {value.name: declared_type(value) for value in proto.graph.output}
    return Model(graph, inputs, outputs, defaults, opsets, metadata, reader.stamps)


def _name_apart(graph: Graph) -> None:
    """Bodies often repeat their nodes' names. Messages and profiles have to tell them apart."""
    seen: Counter[str] = Counter()
    for node in graph.all_nodes():
        seen[title := str(node)] += 1
        if seen[title] > 1:
            node.name = node.proto.name = f"{node.name}#{seen[title]}"


def _opsets(proto: onnx.ModelProto) -> dict[str, int]:
    imports = [opset for function in proto.functions for opset in function.opset_import]
    imports += proto.opset_import
    opsets = {plain_domain(opset.domain): opset.version for opset in imports}
    if not opsets:
        raise InvalidGraph("the model imports no opset; is the file cut short?")
    for domain, version in opsets.items():
        if not 0 <= version < 2**31:
            raise InvalidGraph(f"the model imports version {version} of {domain or 'ai.onnx'!r}")
    if opsets.get("", 0) > (newest := onnx.defs.onnx_opset_version()):
        raise Unsupported(
            f"the model has opset {opsets['']}, and the newest that onnx {onnx.__version__} "
            f"defines is {newest}; upgrade onnx, or export the model for an older opset"
        )
    return opsets
