"""Rules for what language and speech models use: norms, attention, recurrence, int8, control flow."""

import numpy as np
from onnx import TensorProto, helper

from random_graphs import movement
from random_graphs.arithmetic import is_filled_float
from random_graphs.drafts import BOOL, FLOAT32, INT64, replaced, require

INT8, UINT8, INT32 = np.dtype("int8"), np.dtype("uint8"), np.dtype("int32")


def _number(g, value):
    return g.constant(value, FLOAT32)


def spelt_out_norm(g):
    """Its inner values are there for other rules to read, which must stop a fusion."""
    x = g.pick(is_filled_float, dtype=FLOAT32)
    axis = x.rank - 1 if g.chance(0.7) else g.axis(x)[0]

    def mean(y):
        return g.add("ReduceMean", [y, g.constant([axis])], replaced(x, axis, 1), rounds=True)

    centred = g.add("Sub", [x, mean(x)]) if g.chance(0.7) else x
    square = g.add(*g.choice([("Pow", [centred, _number(g, 2)]), ("Mul", [centred, centred])]), rounds=True)
    deviation = g.add("Sqrt", [g.add("Add", [mean(square), _number(g, 0.01)])])
    y = g.add(
        *(
            ("Div", [centred, deviation])
            if g.chance(0.7)
            else ("Mul", [centred, g.add("Reciprocal", [deviation])])
        )
    )
    for op in ("Mul", "Add")[: g.randint(0, 2)]:
        y = g.add(op, [y, g.weights([x.sizes[axis]] + [1] * (x.rank - 1 - axis))])


def spelt_out_gelu(g):
    x = g.pick(dtype=FLOAT32)
    divisor, half = g.choice([(2**0.5, 0.5)] * 3 + [(1.4, 0.5), (2**0.5, 0.51)])  # With near misses.
    step = g.add("Erf", [g.add("Div", [x, _number(g, divisor)], rounds=True)])
    g.add("Mul", [g.add("Mul", [x, g.add("Add", [step, _number(g, 1)])]), _number(g, half)])


def rms_norm(g):
    x = g.pick(is_filled_float)
    g.add("RMSNormalization", [x, g.weights(x.sizes[-1:], x.dtype)], epsilon=0.01, rounds=True)


def attention_op(g):
    query = g.pick(lambda x: x.sizes.all() and x.fixed(1), 4, FLOAT32)
    batch, heads, length, depth = query.sizes
    shared, keys = g.choice([heads[0], heads[0], 1]), g.size()
    key, value = g.weights([batch, shared, keys, depth]), g.input([batch, shared, keys, g.channels()])
    mask = [g.weights(g.choice([[length, keys], [batch, 1, length, keys]]))] if g.chance(0.5) else []
    shape = [batch, heads, length, value.sizes[3]]
    g.add("Attention", [query, key, value, *mask], shape, is_causal=int(g.chance(0.3)), rounds=True)


def recurrent(g):
    x = g.pick(lambda x: x.sizes.all() and x.fixed(2), 3, FLOAT32)
    (length, batch, depth), hidden = x.sizes, g.channels()
    op, gates = g.favourite("cell", [("LSTM", 4), ("GRU", 3), ("RNN", 1)], 1)
    direction = g.choice(["forward", "reverse", "bidirectional"])
    count = 1 + (direction == "bidirectional")
    inputs = [x, g.weights([count, gates * hidden, depth], scale=depth[0] ** -0.5)]
    inputs += [
        g.weights([count, gates * hidden, hidden], scale=hidden**-0.5),
        g.weights([count, 2 * gates * hidden]),
    ]
    if g.chance(0.4):
        inputs.append(
            g.input([batch], INT32, lambda shape, run: g.numbers.integers(1, length[run] + 1, shape))
        )
    options = {"linear_before_reset": g.randint(0, 1)} if op == "GRU" else {}
    shapes = [[length, count, batch, hidden], [count, batch, hidden]]
    g.add_many(op, inputs, shapes, hidden_size=hidden, direction=direction, rounds=True, **options)


def _quantised(g, x):
    """The integers, with their scale and zero point."""
    dtype = g.choice([INT8, UINT8, UINT8])
    scale, zero = _number(g, 2.0 ** -g.randint(3, 6)), g.constant(g.choice([0, 3, 120]), dtype)
    return g.add("QuantizeLinear", [x, scale, zero], dtype=dtype), scale, zero


def _bytes(g, shape):
    return g.constant(g.numbers.integers(-128, 128, shape), INT8)


def integer_product(g):
    x = g.pick(lambda x: x.exact and x.rank > 1 and x.fixed(-1), dtype=FLOAT32)
    (levels, scale, zero), width = _quantised(g, x), g.channels()
    weights, shape = _bytes(g, (x.fixed(-1), width)), [*x.sizes[:-1], width]
    weight_zero = g.constant(g.choice([0, 0, -5]), INT8)
    if g.chance(0.5):
        y = g.add("MatMulInteger", [levels, weights, zero, weight_zero], shape, INT32)
        y = g.add("Cast", [y], dtype=FLOAT32, to=TensorProto.FLOAT)
        g.add("Mul", [y, g.weights([width], scale=1e-4)], rounds=True)
    else:
        left = g.add("DequantizeLinear", [levels, scale, zero], dtype=FLOAT32, rounds=True)
        right = g.add(
            "DequantizeLinear", [weights, _number(g, 0.002), weight_zero], dtype=FLOAT32, private=True
        )
        g.add("MatMul", [left, right], shape)


def integer_convolution(g):
    x = g.pick(lambda x: x.exact and x.fixed(1) and x.sizes[1:].all(), 4, FLOAT32)
    (levels, _, zero), size, outputs = (
        _quantised(g, x),
        g.favourite("integer window", [1, 3], 1),
        g.channels(),
    )
    weights = _bytes(g, (outputs, x.fixed(1), size, size))
    g.add("ConvInteger", [levels, weights, zero], replaced(x, 1, outputs), INT32, pads=[size // 2] * 4)


def einsum(g):
    x = g.pick(lambda x: 1 < x.rank < 5 and x.sizes.all(), dtype=FLOAT32)
    sizes = dict(zip("abcd", x.sizes, strict=False))
    left, right = "".join(sizes), [*g.sample(list(sizes), g.randint(1, 2)), "z"]
    g.shuffle(right)
    sizes["z"] = g.size()
    kept = g.sample(list(sizes), len(sizes) - 1)
    other = g.weights([sizes[letter] for letter in right], scale=0.3)
    equation = f"{left},{''.join(right)}->{''.join(kept)}"
    g.add("Einsum", [x, other], [sizes[letter] for letter in kept], equation=equation, rounds=True)


def scatter(g):
    """Into a copy: whoever else reads the input must not see it."""
    x = g.pick(lambda x: x.rank and x.sizes[0].all())
    count = g.randint(1, x.sizes[0].min())
    rows = g.input([count, 1], INT64, lambda shape, run: g.numbers.permutation(x.sizes[0, run])[:count, None])
    g.add("ScatterND", [x, rows, g.weights(replaced(x, 0, count), x.dtype)])


def top_k(g):
    x = g.pick(lambda x: x.exact and x.rank and x.sizes.all(), dtype=FLOAT32)
    axis, written = g.axis(x)
    count = g.randint(1, x.sizes[axis].min())
    shape = replaced(x, axis, count)
    g.add_many(
        "TopK", [x, g.constant([count])], [shape] * 2, [FLOAT32, INT64], axis=written, largest=g.randint(0, 1)
    )


def compress(g):
    """A size that depends on data, which splits the model into stages."""
    x = g.pick(lambda x: x.rank and x.sizes.all())
    axis, _ = g.axis(x)
    counts = [g.randint(1, size) for size in x.sizes[axis]]
    keep = g.input([x.sizes[axis]], BOOL, lambda shape, run: g.numbers.permutation(shape[0]) < counts[run])
    y = g.add("Compress", [x, keep], replaced(x, axis, counts), axis=axis)
    movement.reshaped(g, y, [y.sizes.prod(0)])


def _body(nodes, inputs, outputs):
    declared = [
        [
            helper.make_tensor_value_info(name, kind, None if kind == TensorProto.FLOAT else [])
            for name, kind in side
        ]
        for side in (inputs, outputs)
    ]
    return helper.make_graph(
        [helper.make_node(op, reads, [name]) for op, reads, name in nodes], "body", *declared
    )


def control_flow(g):
    x = g.pick(dtype=FLOAT32)
    own = f"inner{len(g.case.tensors)}"
    result = (f"{own}y", TensorProto.FLOAT)
    if g.chance(0.5):
        condition = g.input([], BOOL, lambda shape, run: g.chance(0.5))
        yes, no = (_body([(op, [x.name], result[0])], [], [result]) for op in ("Tanh", "Neg"))
        g.add("If", [condition], x.sizes, FLOAT32, then_branch=yes, else_branch=no, rounds=True)
    else:
        require(x.sizes.all())
        inputs = [
            (f"{own}i", TensorProto.INT64),
            (f"{own}go", TensorProto.BOOL),
            (f"{own}x", TensorProto.FLOAT),
        ]
        nodes = [("Identity", [f"{own}go"], f"{own}on"), ("Add", [f"{own}x", x.name], result[0])]
        body = _body(nodes, inputs, [(f"{own}on", TensorProto.BOOL), result])
        trips = g.input([], INT64, lambda shape, run: g.randint(0, 3))
        g.add("Loop", [trips, None, x], x.sizes, FLOAT32, body=body, rounds=True)


RULES = [spelt_out_norm, spelt_out_gelu, rms_norm, attention_op, recurrent, integer_product]
RULES += [integer_convolution, einsum, scatter, top_k, compress, control_flow]
