import importlib

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from tallow.cli import first_difference, main
from tallow.ir.formula import Formula
from tallow.ir.scalar_ops import SCALAR_OPS
from tallow.ops.pointwise import Pointwise

CHAIN = """g (float[n, 5] x) => (float[n, 5] y) {
    [last] y = Add(c, a)
    [first] a = Softmax(x)
    [second] b = Sin(a)
    [third] c = Tanh(b)
}"""  # Files do list their nodes out of order.


def check(*arguments):
    result = CliRunner().invoke(main, ["check", *arguments], catch_exceptions=False)
    return result.exit_code, result.output


def test_a_model_that_agrees(path):
    status, text = check(path, "--shape", "x=4,3", "--every-node")
    assert status == 0 and "agrees with onnxruntime at every node" in text


def test_without_onnxruntime_the_references_are_the_oracle(path, monkeypatch):
    monkeypatch.setattr(first_difference, "has_onnxruntime", lambda: False)
    status, text = check(path)
    assert status == 0 and "agrees with the NumPy references" in text
    assert check(path, "--against", "onnxruntime")[0] == 1


def test_the_references_step_in_where_onnxruntime_has_no_kernel(save):
    status, text = check(save("g (double[3] x) => (double[3] y) { y = Atanh(x) }"))
    assert status == 0 and "onnxruntime can't run" in text and "NumPy references" in text


def test_the_first_node_to_depart_is_named(save, monkeypatch):
    monkeypatch.setitem(SCALAR_OPS, "sin", np.cos)
    status, text = check(save(CHAIN), "--against", "references")
    assert status == 1 and "node 'second' (Sin), in its output 'b'" in text and "still departs" in text
    assert check(save(CHAIN), "--against", "references", "--tolerance", "10")[0] == 0


def test_a_fault_that_only_fusion_shows_is_found(save, monkeypatch):
    def merge_wrongly(nodes):
        merge(nodes)
        formula = nodes[-1].op.formula
        nodes[-1].op = Pointwise(Formula.trace(lambda *terms: formula.inline(*terms) * 2, formula.inputs))

    fuse_pointwise = importlib.import_module("tallow.passes.fuse_pointwise")
    merge = fuse_pointwise._merge
    monkeypatch.setattr(fuse_pointwise, "_merge", merge_wrongly)
    status, text = check(save(CHAIN))
    assert status == 1 and "node 'third' (Tanh)" in text and "only when it is fused" in text


# The runtimes sum in different orders, and the last bit of `big` is a large part of a turn.
MAGNIFYING = """g (float[64, 999] x) => (float[64, 1] y) <float scale = {1e6}, int64[1] axes = {1}> {
    sums = ReduceSum(x, axes)
    big = Mul(sums, scale)
    [wave] wave = Sin(big)
    [last] y = Tanh(wave)
}"""


@pytest.mark.parametrize("oracle", ["onnxruntime", "references"])
def test_a_node_that_magnifies_rounding_is_not_blamed(save, oracle):
    status, text = check(save(MAGNIFYING), "--against", oracle)
    assert status == 1 and "magnifies earlier rounding at node 'wave' (Sin)" in text
    assert "is correct" in text and "first to depart" not in text


def test_a_fault_is_found_behind_a_node_that_magnifies(save, monkeypatch):
    monkeypatch.setitem(SCALAR_OPS, "tanh", np.cos)
    status, text = check(save(MAGNIFYING), "--against", "references")
    assert status == 1 and "first to depart is node 'last' (Tanh)" in text and "Sin" not in text


def test_a_node_that_is_wrong_only_inside_the_model_is_not_excused(save, monkeypatch):
    def load_wrongly(source, **options):
        model = onnx.load_from_string(bytes(source.data))
        for node in model.graph.node:
            node.op_type = "Cos" if node.op_type == "Sin" and len(model.graph.node) > 1 else node.op_type
        return load(model, **options)

    load = first_difference.load
    monkeypatch.setattr(first_difference, "load", load_wrongly)
    status, text = check(save(CHAIN))
    assert status == 1 and "first to depart is node 'second' (Sin)" in text and "don't explain" in text


@pytest.mark.parametrize("scale, status", [(0.0, 0), (1.0, 1)])
def test_random_numbers_are_blamed_only_if_they_reach_an_output(save, scale, status):
    nodes = f"s = Constant<value_float = {scale}>() a = RandomNormalLike(x) c = Mul(a, s) y = Add(c, x)"
    found, text = check(save(f"g (float[9] x) => (float[9] y) {{ {nodes} }}"), "--every-node")
    assert found == status == ("node 'a' (RandomNormalLike)" in text and "random numbers" in text)


def test_external_weights_reach_both_runtimes(path):
    model = onnx.load(path)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones(3, np.float32), "scale"))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, location="weights")
    assert check(path, "--against", "onnxruntime", "--every-node")[0] == 0


def test_a_node_is_rerun_with_its_external_weights(save):
    model = onnx.load(path := save(MAGNIFYING.replace("y = Tanh(wave)", "y = Mul(wave, gain)")))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((64, 1), 2, np.float32), "gain"))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, location="weights")
    assert "magnifies earlier rounding at node 'wave'" in check(path, "--against", "onnxruntime")[1]


@pytest.mark.parametrize(
    "actual, expected, departs",
    [
        ([1.0, 100.005], [1.005, 100.0], False),
        ([1.0, 100.0], [1.02, 100.0], True),
        ([np.nan, np.inf], [np.nan, np.inf], False),
        ([np.nan, 1.0], [1.0, 1.0], True),
        ([1.0, 1.0], [np.inf, 1.0], True),
        (1.0, 2.0, True),
        ([1.0], [[1.0]], True),
        ([2**62], [2**62 + 1], True),
        ([1], [1.0], True),
    ],
)
def test_what_counts_as_departing(actual, expected, departs):
    actual, expected = np.array(actual), np.array(expected)
    assert bool(first_difference.compare("y", actual, expected).departure) == departs
    assert bool(first_difference.compare("y", [expected, actual], [expected, expected]).departure) == departs
