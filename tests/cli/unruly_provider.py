"""A stranger's provider, with one operator for each way that a case can end."""

import os
import signal
import time

from mortise.providers import Executable, Provider

KERNELS = {
    "Abs": lambda x: os.kill(os.getpid(), signal.SIGKILL),
    "Ceil": lambda x: time.sleep(3600),
    "Floor": lambda x: x,
    "Neg": lambda x: -x,
}


class Kernel(Executable):
    def __init__(self, function):
        self.function = function

    def run(self, inputs):
        return [self.function(*inputs)]


class UnrulyProvider(Provider):
    name = "UnrulyExecutionProvider"

    def query(self, node, graph):
        return None if node.op_type in KERNELS else "it knows four operators"

    def compile(self, graph):
        return Kernel(KERNELS[graph.nodes[0].op_type])
