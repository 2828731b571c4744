"""A device that runs plans on the ops' NumPy references: it compiles nothing, and is not the CPU."""

import numpy as np

from tallow.driver.device import Binding, Device, Executable
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Ticket
from tallow.ops.interpreter import interpret


class Finished(Ticket):
    def __init__(self, work, after):
        super().__init__()
        self.error = next((earlier.error for earlier in after if earlier.error), None)
        try:
            self.value = None if self.error else work(Interrupt())
        except Exception as error:
            self.error = error

    def is_finished(self):
        return True

    def wait(self, seconds):
        return True


class Interpreted(Executable, Binding):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def _bind(self, sizes):
        return self

    def run(self, inputs, out=None, interrupt=None):
        results = interpret(self.graph, inputs)
        for array, result in zip(out or (), results, strict=False):
            array[...] = result
        return out or list(map(np.array, results))

    def submit(self, inputs, out=None, after=()):
        return Finished(lambda _: self.run(inputs, out), after)


class ReferenceDevice(Device):
    name, description = "reference", "NumPy"

    def synchronize(self):
        pass

    def plan(self, graph, options):
        return Interpreted(graph)

    def enqueue(self, work, size=0, after=()):
        return Finished(work, after)


REFERENCE = ReferenceDevice()
