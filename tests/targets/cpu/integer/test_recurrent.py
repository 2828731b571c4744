import numpy as np
import pytest

import tallow
from tallow.frontends.onnx import open_program
from tallow.ir.formula import Formula, scalar
from tallow.ops.builder import constant
from tallow.ops.interpreter import Interpreter
from tallow.ops.recurrent import QuantizedRecurrence
from targets.cpu.sequence.checks import MICROSOFT, TypedCheck, beside_onnxruntime, node_model, noise, run_node

F32 = np.dtype("f4")


@pytest.mark.parametrize("hidden", [5, 70])
def test_a_time_step_agrees_with_its_reference(isa, hidden):
    """One step only: a state's last bit may change its level, and so what follows."""
    activations = tuple(
        Formula.trace(lambda x, f=f: scalar(f, x), [F32]) for f in ("sigmoid", "tanh", "tanh")
    )
    scales, zeros = abs(noise(2, 4, hidden)) / 500, noise(2, 4, hidden, dtype="i1").astype(F32)
    weights, extras = (
        noise(2, hidden, 4 * hidden, dtype="i1"),
        np.concatenate([noise(2, 3, hidden), scales, zeros], 1),
    )

    def build(g, gates, *states):
        return g.apply_many(
            QuantizedRecurrence("lstm", activations), gates, constant(weights), constant(extras), *states
        )

    state = ("f4", 2, "b", hidden)
    check = TypedCheck(build, ("f4", "t", "b", 2, 4 * hidden), state, state, tolerance=1e-6, isa=isa)
    for batch in (1, 2, 9):
        check.at(t=1, b=batch)
    check.run(*check.inputs(t=6, b=3))  # The same bits on any number of threads.


def lstm_inputs(directions, dtype="i1", per_column=False, batch=1, hidden=20, depth=7):
    shape = (directions, 4 * hidden) if per_column else (directions,)
    scale, zero = (1 + abs(noise(*shape))) / 900, np.full(shape, 120 * (dtype == "u1"), dtype)
    weights = [noise(directions, rows, 4 * hidden, dtype=dtype) // 2 for rows in (depth, hidden)]
    states = [noise(directions, batch, hidden, seed=seed) / 3 for seed in (1, 2)]
    return [
        noise(6, batch, depth),
        *weights,
        noise(directions, 8 * hidden),
        None,
        *states,
        None,
        *[scale, zero] * 2,
    ]


@pytest.mark.parametrize("dtype, per_column", [("i1", False), ("i1", True), ("u1", False)])
@pytest.mark.parametrize("direction, batch", [("forward", 1), ("reverse", 3), ("bidirectional", 2)])
def test_the_operator_agrees_with_onnxruntime(dtype, per_column, direction, batch):
    inputs = lstm_inputs(1 + (direction == "bidirectional"), dtype, per_column, batch)
    options = {"domain": MICROSOFT, "direction": direction, "hidden_size": 20}
    beside_onnxruntime("DynamicQuantizeLSTM", inputs, 3, tolerance=0.01, **options)


def test_sequences_of_different_lengths():
    inputs = lstm_inputs(2, batch=3)
    inputs[4] = np.int32([6, 0, 2])
    model, feeds = node_model("DynamicQuantizeLSTM", inputs, 3, domain=MICROSOFT, direction="bidirectional")
    expected = Interpreter().run(open_program(model), feeds)
    for name, y in tallow.load(model).run(feeds).items():
        np.testing.assert_allclose(y, expected[name], atol=0.005)


@pytest.mark.parametrize(
    "position, wrong, complaint",
    [
        (8, np.ones(3, "f4"), "don't fit"),
        (11, np.zeros((1, 79), "i1"), "don't fit"),
        (11, np.zeros(1, "u1"), "zero point of the same type"),
        (2, np.zeros((1, 20, 80), "f4"), "uint8 or int8"),
    ],
)
def test_misfits_are_refused(position, wrong, complaint):
    inputs = lstm_inputs(1)
    inputs[position] = wrong
    with pytest.raises(tallow.ModelError, match=f"(?s)'only'.*{complaint}"):
        run_node("DynamicQuantizeLSTM", inputs, domain=MICROSOFT)
