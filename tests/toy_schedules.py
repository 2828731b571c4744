"""Hand-made schedules of toy kernels, which test the executor apart from lowering."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import tallow
from tallow.driver.device import PlanOptions
from tallow.errors import Origin
from tallow.ir.graph import Graph, Value
from tallow.ir.guards import SizeFacts
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import variable
from tallow.ir.types import FLOAT32, TensorType
from tallow.targets.cpu.codegen.builder import I64
from tallow.targets.cpu.kernel import Kernel
from tallow.targets.cpu.parameters import SIZE, Address
from tallow.targets.cpu.steps import KernelStep, Schedule, Work

N = variable("n")


class Add(Kernel):
    """One job an element: y[i] = x[i] + w[0], by way of scratch, after `delay` idle turns."""

    def parameters(self):
        return {"x": Address(), "w": Address(), "y": Address(), "delay": SIZE}

    def emit(self, job):
        x, w, y, delay = job.arguments.x, job.arguments.w, job.arguments.y, job.arguments.delay
        job.scratch[0] = x[job.index]
        with job.k.loop(0, delay):
            job.scratch.load(once=True)
        y[job.index] = job.scratch.load(once=True) + w[0]


class XToY(Kernel):
    def parameters(self):
        return {"x": Address(), "y": Address()}


class Unary(XToY):
    intrinsic: str

    def emit(self, job):
        x, y = job.arguments.x, job.arguments.y
        y[job.index] = job.k.intrinsic(self.intrinsic, x[job.index])


class Below(XToY):
    """Copies, and reports an element at or above `limit` as a bad index."""

    limit: int

    def emit(self, job):
        x, y = job.arguments.x, job.arguments.y
        y[job.index] = x[job.index]
        with job.k.when(x[job.index] >= float(self.limit)):
            job.report_bad_index(x[job.index].to(I64), job.k.lift(self.limit))


def vector(kind, position=-1, size=N, dtype=FLOAT32, value=None):
    return View(Buffer(kind, size * dtype.itemsize, position, value), dtype, (size,), (1,))


def constant(*numbers):
    data = np.array(numbers, np.float32)
    return vector(
        "constant", size=len(data), value=Value(TensorType(FLOAT32, data.shape), source=lambda: data)
    )


def step(kernel, *arguments, jobs=N, name="toy", scratch=64):
    named = dict(zip(kernel.parameters(), arguments, strict=True))
    return KernelStep.of(kernel, named, jobs, Work("toy", (Origin(name, "Toy"),), flops=N), scratch)


def chain(length, delay=0):
    """Adds 1 `length` times."""
    views = [vector("input", 0), *[vector("temporary") for _ in range(length - 1)], vector("output", 0)]
    one = constant(1)
    return [step(Add(), views[i], one, views[i + 1], delay, name=f"add{i}") for i in range(length)]


def executable(steps, threads=2, inputs=None, outputs=None, tables=None, **options):
    types = [inputs or [TensorType(FLOAT32, (N,))], outputs or [TensorType(FLOAT32, (N,))]]
    graph = Graph(list(map(Value, types[0])), [], list(map(Value, types[1])), SizeFacts({N: 100}))
    return tallow.device("cpu").adopt(graph, Schedule(steps, tables or {}), PlanOptions(threads, **options))


def ramp(n):
    return np.arange(n, dtype=np.float32)


def run_python(code, **environment):
    """Runs `code` in a new process that has this module's names, and returns the finished process."""
    source = "from toy_schedules import *\nfrom tallow import Pending\n" + textwrap.dedent(code)
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    done = subprocess.run(
        [sys.executable, "-c", source], env=environment, capture_output=True, text=True, timeout=300
    )
    print(done.stderr)
    done.check_returncode()
    return done
