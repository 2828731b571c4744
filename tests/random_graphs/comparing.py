"""Runs a case natively and on an oracle, and says how the two differ."""

import traceback
import types
from typing import NamedTuple
from unittest import mock

import numpy as np

import tallow
from tallow.frontends.onnx import open_program
from tallow.ir.graph import Op
from tallow.ops.halves import HalfCast
from tallow.ops.interpreter import Interpreter
from tallow.runtime.function import Function
from tallow.runtime.planned import plan_options
from tallow.targets.cpu.lowering import splits

TOLERANCES = {2: 2e-3, 4: 2e-5, 8: 2e-5}  # Of the largest output, by the float's bytes.
NOISE = 2e-6  # Of a tensor's largest element: about the error of one Winograd convolution.


class Setup(NamedTuple):
    device: str = "cpu"
    isa: str | None = None
    threads: int = 1
    guard: str | None = None  # "after" or "before": a guard page on that side of every buffer.
    oracle: str = "references"  # Or "onnxruntime", which also checks the importer.


class Difference(NamedTuple):
    kind: str  # What a smaller case must also show, to count as the same fault.
    detail: str


class OracleRefused(Exception):
    """The oracle can't run this case, so it proves nothing."""


def references(case, program=None):
    program = program or open_program(case.model())
    with np.errstate(all="ignore"):
        return [Interpreter().run(program, feeds) for feeds in case.feeds]


def _onnxruntime(case):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if any(tensor.dtype == np.float16 or not tensor.sizes.all() for tensor in case.tensors.values()):
        raise OracleRefused  # It rounds float16 after some ops, and is erratic on empty tensors.
    try:
        session = onnxruntime.InferenceSession(case.model().SerializeToString(), options)
        return [dict(zip(case.outputs, session.run(None, feeds), strict=True)) for feeds in case.feeds]
    except Exception as error:
        raise OracleRefused from error


class _Noisy(Op):
    inner: Op
    numbers: np.random.Generator

    def reference(self, *inputs):
        y = self.inner.reference(*inputs)
        if isinstance(y, tuple) or y.dtype.kind != "f":
            return y
        return (y + NOISE * _largest(y) * self.numbers.uniform(-1, 1, y.shape)).astype(y.dtype)


class _NoisyStages(NamedTuple):
    builder: object
    case: object
    numbers: np.random.Generator

    def build(self, values):
        stage = self.builder.build(values)
        for node in stage.graph.nodes:
            tensor = self.case.tensors.get(node.origins[0].name) if node.origins else None
            if tensor and not tensor.exact and not isinstance(node.op, HalfCast):
                node.op = _Noisy(node.op, self.numbers)
        stage.following = stage.following and self._replace(builder=stage.following)
        return stage


def _sensitivity(case, run, name, expected):
    """How far rounding errors in the inexact nodes can move an output."""
    program = open_program(case.model())
    entry = _NoisyStages(program.entry, case, np.random.default_rng(0))
    noisy = types.SimpleNamespace(entry=entry, outputs=program.outputs)
    trials = [references(case, noisy)[run][name] for _ in range(4)]
    return max(_largest(trial.astype(np.float64) - expected) for trial in trials)


def _largest(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _mismatch(case, run, name, actual, expected):
    tensor = case.tensors[name]
    for whose, array in (("native", actual), ("oracle's", expected)):
        if (array.dtype, array.shape) != (tensor.dtype, tensor.shape(run)):
            return f"the {whose} is {array.dtype}{array.shape}, not {tensor.dtype}{tensor.shape(run)}"
    wrong = (actual != expected) & ((actual == actual) | (expected == expected))
    if wrong.any() and not tensor.exact:
        with np.errstate(invalid="ignore"):
            error = np.abs(actual.astype(np.float64) - expected)
        allowed = TOLERANCES[tensor.dtype.itemsize] * _largest(expected)
        if (wrong & ~(error <= allowed)).any():
            allowed += 4 * _sensitivity(case, run, name, expected)
        wrong &= ~(error <= allowed)
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} of {wrong.size} differ, first at {at}: {actual[at]} for {expected[at]}"


def _native(case, program, setup):
    options = plan_options(setup.threads, isa=setup.isa, guard_pages=setup.guard)
    # These tensors are small, and would otherwise seldom be split between threads.
    with mock.patch.object(splits, "MIN_JOB", 40 if setup.threads > 1 else splits.MIN_JOB):
        with tallow.Model(program, Function.of(program, tallow.device(setup.device), options)) as model:
            return [model.run(feeds) for feeds in case.feeds]


def compare(case, setup):
    """The first difference, or None."""
    try:
        program = open_program(case.model())
        expected = references(case, program) if setup.oracle == "references" else _onnxruntime(case)
        actual = _native(case, program, setup)
        alone = _native(case, program, setup._replace(threads=1)) if setup.threads > 1 else actual
    except OracleRefused:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = "".join(traceback.format_list(frames[-3:]))
        return Difference(f"{type(error).__name__} in {frames[-1].name}", f"{error}\n{places}")
    for run, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        for name in case.outputs:
            if detail := _mismatch(case, run, name, ours[name], theirs[name]):
                return Difference("wrong output", f"{name} in run {run}: {detail}")
            if ours[name].tobytes() != alone[run][name].tobytes():
                return Difference("wrong output", f"{name} in run {run} depends on the number of threads")
    return None
