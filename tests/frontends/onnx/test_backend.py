import numpy as np
import pytest
from onnx import helper

import tallow
from frontends.onnx.models import floats, parsed
from tallow import backend

MODEL = parsed(
    "(float[n] a, float[n] b) => (float[n] total, float[n] gap) { total = Add(a, b) gap = Sub(a, b) }"
)


def test_inputs_and_outputs_go_by_position_or_by_name():
    a, b, prepared = floats(3), floats(3, seed=1), backend.prepare(MODEL)
    for results in (prepared.run([a, b]), prepared.run({"b": b, "a": a}), backend.run_model(MODEL, (a, b))):
        np.testing.assert_array_equal(results[0], a + b)
        np.testing.assert_array_equal(results["gap"], a - b)
    with pytest.raises(tallow.InputError, match="3 inputs"):
        prepared.run([a, b, b])


def test_a_node_runs_at_the_opset_asked_for():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), floats(2, 3, 4)
    np.testing.assert_allclose(backend.run_node(node, [x])[0].sum(2), 1, 1e-6)
    np.testing.assert_allclose(backend.run_node(node, [x], opset_version=11)[0].sum((1, 2)), 1, 1e-6)
    assert backend.run_node(helper.make_node("SequenceLength", ["s"], ["n"]), [[x, x]])[0] == 2


def test_devices_and_compatibility():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(parsed("(float[1] x) => (float[1] y) { y = Unheard(x) }"))
    with pytest.raises(tallow.DeviceError, match="CUDA"):
        backend.prepare(MODEL, "CUDA")
