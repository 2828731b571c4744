"""Control flow and sizes that depend on data, for a front end that is not ONNX's."""

import subprocess
import sys

import numpy as np
import pytest

import tallow
from tallow.errors import Origin
from tallow.frontends.common.importers import Importer
from tallow.frontends.common.lowering import Inline, OnHost
from tallow.frontends.common.stages import Subprogram
from tallow.frontends.common.steps import Body, ImportStep, alias
from tallow.ir.program import TensorInfo
from tallow.runtime.function import Function
from tallow.runtime.planned import plan_options


def double(g, x):
    return g.pointwise(lambda x: x + x, x)


def square(g, x):
    return g.pointwise(lambda x: x * x, x)


def positives(g, x):
    if x.rank != 1:
        raise g.invalid("it takes a vector")
    return OnHost(lambda x: x[x > 0], shapes=[(None,)])


def choose(g, condition, *, yes, no):
    taken = yes if g.array(condition).item() else no
    return Inline([*taken.steps, alias(taken.outputs[0].name, g.step.outputs[0], g.step.origin)], {})


def until_large(g, x, *, body):
    def run(once, x):
        while x.max() < 100:
            (x,) = once(x)
        return x

    return OnHost(run, body=body, arity=1)


def step(function, inputs, output, **bodies):
    inputs = tuple(inputs.split())
    reads = (*inputs, *(name for each in bodies.values() for name in each.captures))
    return ImportStep(
        Importer(function), Origin(output, function.__name__), 1, inputs, (output,), bodies, reads, {}
    )


def body(inputs, *steps, captures=()):
    inputs, outputs = (
        [TensorInfo(name, None, None) for name in names] for names in (inputs, steps[-1].outputs)
    )
    return Body(inputs, outputs, {}, list(steps), captures)


def function_of(inputs, *steps):
    return Function.of(
        Subprogram.of(body(inputs, *steps), len(inputs), {}), tallow.device("cpu"), plan_options()
    )


def test_a_size_that_depends_on_data_makes_two_stages_for_all_sizes():
    function = function_of(["x"], step(double, "x", "a"), step(positives, "a", "b"), step(square, "b", "y"))
    plans = tallow.stats().plans
    for x in ([1, -2, 3], [-1, 2, 3, 4, -5, 6, 7], [-1, -2]):
        x = np.array(x, np.float32)
        np.testing.assert_array_equal(function.run({"x": x})["y"], (2 * x[x > 0]) ** 2)
    (first,) = function.variants.known
    (second,) = first.following.known
    assert second.stage.is_last and tallow.stats().plans - plans == 2


def test_a_branch_and_a_loop():
    yes, no = (body([], step(op, "x", op.__name__), captures=("x",)) for op in (double, square))
    loop = step(until_large, "a", "y", body=body(["v"], step(double, "v", "w")))
    function = function_of(["c", "x"], step(choose, "c", "a", yes=yes, no=no), loop)
    for condition, wanted in [(True, [64, 192]), (False, [16, 144]), (True, [64, 192])]:
        results = function.run({"c": np.array(condition), "x": np.array([1, 3], np.float32)})
        assert results["y"].tolist() == wanted


def test_an_error_names_the_step_and_not_onnx():
    with pytest.raises(tallow.ModelError, match="it takes a vector") as caught:
        function_of(["x"], step(positives, "x", "kept")).run({"x": np.ones((2, 2), np.float32)})
    assert "kept" in str(caught.value) and "onnx" not in str(caught.value).lower()


def test_none_of_it_imports_the_onnx_front_end():
    program = (
        f"import runpy, sys; runpy.run_path({__file__!r})['test_a_branch_and_a_loop'](); "
        "print([name for name in sys.modules if 'onnx' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
