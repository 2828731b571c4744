"""A first call's work grows as the model does. It is counted in lines of Python, which no load disturbs."""

import sys

import numpy as np
import pytest
from onnx import ValueInfoProto, helper, numpy_helper
from onnx.helper import make_node as node

import tallow
from tallow.driver.arena import Lifetime, assign_slots
from tallow.frontends.onnx import open_program
from tallow.passes.simplify import simplify

X = np.linspace(-1, 2, 64, dtype=np.float32).reshape(4, 16)


def lines_run(work):
    count, earlier = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


def graph(nodes, outputs, inputs=(), weights=()):
    return helper.make_graph(nodes, "g", inputs, [ValueInfoProto(name=name) for name in outputs], weights)


def model(nodes, outputs, **weights):
    x = helper.make_tensor_value_info("x", 1, X.shape)
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", 19)]
    return helper.make_model(graph(nodes, outputs, [x], weights), opset_imports=opsets, ir_version=10)


def branches(count, *, kept):
    """A chain of Ifs on data. With `kept`, every result is needed to the end."""
    nodes, names, results = [], ["x"], [X]
    thresholds = {f"t{i}": np.float32(i % 3 - 1) for i in range(count)}
    for i, (threshold, value) in enumerate(thresholds.items()):
        yes, no = (graph([node(op, names[-1:], [f"{op}{i}"])], [f"{op}{i}"]) for op in ("Neg", "Abs"))
        nodes += [
            node("ReduceSum", names[-1:], [f"s{i}"], keepdims=0),
            node("Greater", [f"s{i}", threshold], [f"c{i}"]),
            node("If", [f"c{i}"], [f"y{i}"], then_branch=yes, else_branch=no),
        ]
        names.append(f"y{i}")
        results.append(-results[-1] if results[-1].sum() > value else abs(results[-1]))
    if not kept:
        return model(nodes, names[-1:], **thresholds), {names[-1]: results[-1]}
    nodes.append(node("Concat", names, ["all"], axis=0))
    expected = {"all": np.concatenate(results), **dict(zip(names[1:], results[1:], strict=True))}
    return model(nodes, expected, **thresholds), expected


def first_call_lines(count, kept):
    source, expected = branches(count, kept=kept)
    outputs = {}
    lines = lines_run(lambda: outputs.update(tallow.load(source, threads=1).run({"x": X})))
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array)
    return lines


@pytest.mark.parametrize("kept", [False, True])
def test_a_stage_costs_the_same_however_many_follow(kept):
    first_call_lines(6, kept)  # Imports and kernels.
    few, some, many = (first_call_lines(count, kept) for count in (8, 16, 64))
    assert (many - some) / 48 < 1.03 * (some - few) / 8


def test_equal_nodes_are_merged_in_linear_time():
    def lines(count):
        names = [f"y{i}" for i in range(count)]
        source = model([node("Neg", ["x"], [name], name) for name in names], names)
        graph = open_program(source.SerializeToString()).guess().graph
        assert len(graph.nodes) == count
        lines = lines_run(lambda: simplify(graph))
        assert {origin.name for origin in graph.outputs[-1].node.origins} == set(names)
        return lines

    assert lines(400) < 4.2 * lines(100)


@pytest.mark.parametrize(
    "life",
    [
        lambda i, n: Lifetime(i, n, 64),
        lambda i, n: Lifetime(i, 2 * n - i, i),
        lambda i, n: Lifetime(i, i + n // 3, i % 7),
        lambda i, n: Lifetime(i, n, 64) if i < n // 2 else Lifetime(n + i, n + i, 32),
    ],
    ids=["all at once", "nested", "sliding", "wide, then narrow"],
)
def test_slots_are_assigned_in_nearly_linear_time(life):
    few, many = (lines_run(lambda n=n: assign_slots([life(i, n) for i in range(n)])) for n in (250, 1000))
    assert many < 5.5 * few
