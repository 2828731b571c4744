import numpy as np
import pytest
from kernel_checks import every_isa

import tallow
from tallow.ir.formula import Formula, scalar
from tallow.ops.recurrent import GATES, Recurrence
from targets.cpu.sequence.checks import TypedCheck, assert_close, beside_onnxruntime, noise, run_node

SIGMOID, TANH = (
    Formula.trace(lambda x, op=op: scalar(op, x), [np.dtype("f4")]) for op in ("sigmoid", "tanh")
)


def layer(op, directions=1, hidden=19, batch=7, time=5):
    width = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    weights = [noise(directions, width, size) / 3 for size in (6, hidden)]
    inputs = [noise(time, batch, 6), *weights, noise(directions, 2 * width)]
    inputs += [(np.arange(batch, dtype="i4") * 5 + 5) % (time + 1), noise(directions, batch, hidden)]
    if op == "LSTM":
        inputs += [noise(directions, batch, hidden, seed=1), noise(directions, 3 * hidden)]
    return inputs, 3 if op == "LSTM" else 2


@every_isa
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_kernel_on_every_remainder(cell, isa):
    op = Recurrence(cell, (SIGMOID, TANH, TANH), ragged=True)

    def build(g, gates, weights, extras, state, lengths):
        hidden = state.shape[2]
        gates = g.reshape(gates, (*gates.shape[:3], GATES[cell] * hidden))
        weights = g.reshape(g.pointwise(lambda x: x * 0.1, weights), (2, hidden, GATES[cell] * hidden))
        return g.apply_many(op, gates, weights, extras, *[state] * op.states, lengths)

    types = [
        ("f4", "t", "b", 2, GATES[cell], "h"),
        ("f4", 2, "h", GATES[cell], "h"),
        ("f4", 2, 3 * (op.states - 1), "h"),
    ]
    check = TypedCheck(build, *types, ("f4", 2, "b", "h"), ("i4", "b"), tolerance=3e-6, isa=isa)
    for time, batch, hidden in [
        (1, 1, 1),
        (0, 2, 3),
        (3, 0, 3),
        (4, 2, 16),
        (3, 4, 17),
        (5, 13, 37),
        (2, 9, 7),
        (5, 1, 227),  # Three threads share each time step, and one thread does not.
        (2, 8, 301),  # Weights that outgrow L2.
    ]:
        *inputs, lengths = check.inputs(t=time, b=batch, h=hidden)
        check.on(*inputs, np.where(np.arange(batch) % 3, lengths % (time + 1), time).astype("i4"))


@pytest.mark.parametrize(
    "op, attributes",
    [
        ("RNN", {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("RNN", {"direction": "bidirectional", "activations": ["Softsign", "Relu"], "clip": 1.5}),
        ("GRU", {"direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.8}),
        ("LSTM", {"direction": "bidirectional", "clip": 0.7}),
        ("LSTM", {"direction": "reverse", "input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Elu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.9, 1.2],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
)
def test_beside_onnxruntime(op, attributes):
    inputs, outputs = layer(op, 1 + (attributes.get("direction") == "bidirectional"))
    beside_onnxruntime(op, inputs, outputs, fed=(0, 4, 5), hidden_size=19, **attributes)


def test_batch_first_layout_and_float64_give_the_same():
    inputs, _ = layer("LSTM", 2)
    y, *last = run_node("LSTM", inputs, 3, direction="bidirectional")
    turned = [x.swapaxes(0, 1) if i in (0, 5, 6) else x for i, x in enumerate(inputs)]
    expected = [y.transpose(2, 0, 1, 3), *(x.swapaxes(0, 1) for x in last)]
    for dtype in ("f4", "f8"):
        given = [x.astype(dtype) if x.dtype.kind == "f" else x for x in turned]
        results = run_node("LSTM", given, 3, direction="bidirectional", layout=1)
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted.astype(dtype), 3e-6)


@pytest.mark.parametrize(
    "position, given, attributes, complaint",
    [
        (4, np.full(7, 6, "i4"), {}, "6 is out of range"),
        (4, np.full(7, -1, "i4"), {}, "-1 is out of range"),
        (4, np.ones(6, "i4"), {}, "sequence lengths should have the shape"),
        (5, noise(1, 6, 19), {}, "initial state should have the shape"),
        (0, noise(5, 7, 5), {}, "inner sizes differ"),
        (3, None, {"hidden_size": 18}, "hidden_size=18"),
        (3, None, {"activations": ["Sigmoid", "Gelu"]}, "'Gelu' is not supported"),
    ],
)
def test_bad_input_is_refused(position, given, attributes, complaint):
    inputs, _ = layer("GRU")
    inputs[position] = given
    with pytest.raises(tallow.TallowError, match=complaint):
        run_node("GRU", inputs, fed=(0, 4, 5), **attributes)
