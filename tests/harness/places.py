"""The three kinds of memory that a tensor can lie in, and providers with chosen capabilities."""

import contextlib
from functools import cached_property

import numpy as np
import pytest

import mortise
from mortise.providers import Capabilities, Executable, Provider, registry
from mortise.providers.tensors.bound import fit
from tests.harness.running import OPENCL, SIMD


class Place:
    def __init__(self, name):
        self.name = name
        self.provider = SIMD if name == "host" else OPENCL

    @cached_property
    def device(self):
        if self.name == "host":
            return "cpu"
        from mortise.providers.opencl.driver.context import OpenCLContext, open_device
        from mortise.providers.opencl.driver.devices import all_devices

        # Under Oclgrind the only device calls itself a GPU.
        shared = open_device("cpu:0" if "cpu:0" in all_devices() else None)
        if self.name == "shared":
            return shared
        return OpenCLContext(shared.queue, "opencl:discrete", may_share=False)

    @property
    def request(self):
        """For a session's list of providers."""
        return self.provider, {} if self.name == "host" else {"device": self.device}

    def tensor(self, values):
        return mortise.Tensor.from_numpy(np.asarray(values), self.device, copy=True)

    def empty(self, shape=None, dtype=np.float32):
        tensor = mortise.Tensor(dtype, shape, self.device)
        return tensor if shape is None else tensor.allocate()


HOST, SHARED, DISCRETE = map(Place, ("host", "shared", "discrete"))


def at(*places):
    return pytest.mark.parametrize("place", places, ids=lambda place: place.name)


everywhere = at(HOST, SHARED, DISCRETE)


def run_bound(session, inputs, outputs):
    """Run once on these tensors, and give the recording."""
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)
    with mortise.record() as recording:
        session.run_with_iobinding(binding)
    return recording


_FUNCTIONS = {"Neg": np.negative, "Add": np.add, "MatMul": np.matmul}


class _Interpreter(Executable):
    def __init__(self, provider, graph):
        self.provider, self.graph = provider, graph

    def run(self, inputs):
        graph = self.graph
        self.provider.on_run(inputs)
        values = {name: weight.array() for name, weight in graph.constants.items()}
        values.update(zip(graph.inputs, map(np.asarray, inputs), strict=True))
        for node in graph.nodes:
            values[node.outputs[0]] = _FUNCTIONS[node.op_type](*map(values.get, node.inputs))
        return [values[name] for name in graph.outputs]

    def run_bound(self, inputs, targets):
        results = self.run(inputs)
        for name, target, result in zip(self.graph.outputs, targets, results, strict=True):
            if target is not None:
                fit(target, result.shape, name)
                target.write(result)
        return [target or result for target, result in zip(targets, results, strict=True)]


@contextlib.contextmanager
def toy_provider(**can):
    """Registers `Toy`, whose `graphs` and `seen` list what it compiled and was given to run."""

    class Toy(Provider):
        name = "Toy"
        capabilities = Capabilities(**can)

        def query(self, node, graph):
            return None if node.op_type in _FUNCTIONS else "it is only a toy"

        def compile(self, graph):
            Toy.graphs.append(graph)
            return _Interpreter(self, graph)

        def on_run(self, inputs):
            Toy.seen.append(inputs)

    Toy.graphs, Toy.seen = [], []
    registry.add(Toy)
    try:
        yield Toy
    finally:
        registry.remove(Toy.name)
