"""A step's arguments are checked against what its kernel declares."""

import re

import numpy as np
import pytest
from toy_schedules import N, executable, ramp, vector

from tallow.targets.cpu.isa import ISAS
from tallow.targets.cpu.kernel import InnerJob, Kernel
from tallow.targets.cpu.kernels.operands import Strided
from tallow.targets.cpu.parameters import SIZE, Address
from tallow.targets.cpu.steps import KernelStep, Work

X, Y = vector("input", 0), vector("output", 0)
GOOD = {"y": Y, "unused": None, "shift": 3, "x": {"strides": [2], "start": X}}


class Sample(Kernel):
    """y[i] = x[stride * i] + shift, with its arguments read in another order than they are declared."""

    def parameters(self):
        return {"shift": SIZE, "x": Strided.parameters(1), "unused": None, "y": Address()}

    def emit(self, job):
        a = job.arguments
        y, x = a.y, Strided(a.x)
        y[job.index] = x.at(job.index).load() + a.shift.to(y.pointee)


def made(arguments):
    return KernelStep.of(Sample(), arguments, N // 2, Work("sample", ()))


def test_arguments_go_by_name_and_not_by_order():
    (y,) = executable([made(GOOD)]).bind((8,)).run([ramp(8)])
    assert y[:4].tolist() == [3, 5, 7, 9]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": {"start": X}}, "Sample.x lacks ['strides']"),
        ({"x": X}, "Sample.x lacks ['start', 'strides']"),
        ({"other": 1}, "Sample does not take ['other']"),
        ({"x": {"start": X, "strides": [2, 1]}}, "Sample.x.strides must be a list of 1"),
        ({"x": {"start": X, "strides": [X]}}, "Sample.x.strides.0 must be a size"),
        ({"shift": 1.5}, "Sample.shift must be a size"),
        ({"y": N}, "Sample.y must be the address of float"),
        ({"y": None}, "Sample.y must be the address of float"),
        ({"y": Y._replace(dtype=np.dtype(np.float64))}, "Sample.y must be the address of float"),
        ({"y": Y._replace(dtype=np.dtype(np.int32))}, "Sample.y must be the address of float"),
        ({"unused": 0}, "Sample.unused must be None"),
    ],
)
def test_a_step_that_does_not_match_is_refused(change, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        made(GOOD | change)


class Outer(Sample):
    def emit(self, job):
        a = job.arguments
        InnerJob(job, Sample(), GOOD | {"y": a.y, "x": {"start": a.shift, "strides": [a.shift]}})


def test_so_is_a_kernel_inside_another():
    with pytest.raises(TypeError, match=re.escape("Sample.x.start must be the address of float")):
        Outer().source("kernel", ISAS["generic"])
