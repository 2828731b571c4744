"""Rules that add pointwise ops, reductions and norms."""

import numpy as np
from onnx import helper

from random_graphs.drafts import BOOL, FLOAT32, INT64, broadcast, replaced, require

SMOOTH = ["Sigmoid", "Tanh", "Erf", "Softplus", "Softsign", "Elu", "Selu", "LeakyRelu", "HardSigmoid"]
SMOOTH += ["HardSwish", "Mish", "Gelu", "Sin", "Cos", "Atan", "Asinh"]
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]


def is_number(x):
    return x.dtype != BOOL


def is_filled_float(x):
    return x.is_float and x.rank and x.sizes.all()


def _combine(g, op, *operands, dtype=None, **options):
    shape = broadcast(*operands)
    require(shape is not None)
    return g.add(op, operands, shape, dtype, **options)


def activation(g, x=None):
    x = x or g.pick(lambda x: x.is_float)
    op = g.favourite("activation", [*SMOOTH, *["Relu"] * 8, "Clip", "Clip", "PRelu", "Abs", "Neg", "Swish"])
    if op == "Clip":
        return g.add(op, [x, *(g.constant(bound, x.dtype) for bound in g.choice([(0, 6), (-0.5, 0.25)]))])
    if op == "PRelu":
        slope = g.weights([x.sizes[1]] + [1] * (x.rank - 2) if x.rank > 1 else [], x.dtype)
        return g.add(op, [x, slope], rounds=True)
    if op == "Swish":
        return g.add("Mul", [x, g.add("Sigmoid", [x], rounds=True)])
    return g.add(op, [x], rounds=op in SMOOTH)


def positive_function(g):
    x = g.pick(lambda x: x.is_float)
    bounds = [g.constant(bound, x.dtype) for bound in (0.25, 3)]
    positive = g.add("Clip", [x, *bounds])
    op = g.favourite("positive", ["Sqrt", "Log", "Exp", "Reciprocal", "Pow", "Div"])
    if op == "Pow":
        g.add(op, [positive, g.constant(g.favourite("power", [2, 3, 0.5, -1, 1.7, 1]), x.dtype)], rounds=True)
    elif op == "Div":
        _combine(g, op, g.partner(x), positive, rounds=True)
    else:
        g.add(op, [positive], rounds=True)


def binary(g):
    x = g.pick(is_number)
    op = g.favourite("binary", ["Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"])
    _combine(g, op, *g.sample([x, g.partner(x)], 2), rounds=op not in ("Max", "Min"))


def variadic(g):
    x = g.pick(lambda x: x.is_float)
    _combine(
        g, g.favourite("variadic", ["Sum", "Mean", "Max"], 1), x, g.partner(x), g.partner(x), rounds=True
    )


def integer(g):
    x = g.pick(lambda x: x.dtype.kind in "iu") if g.chance(0.7) else g.fresh(dtype=INT64)
    op = g.favourite("integer", ["Div", "Mod", "BitwiseAnd", "BitwiseXor", "BitwiseNot", "Abs", "Sign"])
    if op in ("Div", "Mod"):
        divisor = g.choice([2, 3, 7] + ([-2, -5] if x.dtype.kind == "i" else []))
        g.add(op, [x, g.constant(divisor, x.dtype)])
    elif op in ("BitwiseAnd", "BitwiseXor"):
        _combine(g, op, x, g.partner(x))
    else:
        g.add(op, [x])


def rounding(g):
    x = g.pick(lambda x: x.is_float and x.exact)
    g.add(g.favourite("rounding", ["Floor", "Ceil", "Round", "Sign"]), [x])


def compare(g):
    x = g.pick(lambda x: is_number(x) and x.exact)
    op = g.favourite("compare", ["Less", "Greater", "Equal", "LessOrEqual"])
    mask = _combine(g, op, x, g.partner(x, exact=True), dtype=BOOL)
    if g.chance(0.3):
        mask = _combine(g, g.favourite("logic", ["And", "Or", "Xor"], 1), mask, g.partner(mask))
    if g.chance(0.7):
        _combine(g, "Where", mask, x, g.partner(x), dtype=x.dtype)


def cast(g):
    x = g.pick()
    dtype = g.other_dtype() if x.dtype == FLOAT32 else FLOAT32
    require(x.exact or dtype == np.float64)
    if x.is_float and dtype not in (BOOL, np.float64):  # Beyond the type's range a cast is undefined.
        x = g.add("Clip", [x, *(g.constant(bound, x.dtype) for bound in (-99 * (dtype.kind != "u"), 99))])
    g.add("Cast", [x], dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))


def reduce(g):
    x = g.pick(lambda x: x.rank and (x.is_float or x.dtype in (np.int32, np.int64)))
    op = g.favourite("reduction", REDUCTIONS) if x.is_float else g.choice(["Sum", "Max"])
    axes = g.sample(range(x.rank), g.randint(1, x.rank)) if g.chance(0.6) else [x.rank - 1]
    require(op == "Sum" or x.sizes.all())
    keep = g.chance(0.6)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.sizes) if keep or axis not in axes]
    written = g.constant([axis - x.rank * g.chance(0.3) for axis in axes])
    g.add(f"Reduce{op}", [x, written], shape, keepdims=int(keep), rounds=op not in ("Max", "Min"))


def arg_reduce(g):
    x = g.pick(lambda x: is_number(x) and x.exact and x.sizes.all())
    (axis, written), keep = g.axis(x), g.chance(0.5)
    shape = replaced(x, axis, 1) if keep else np.delete(x.sizes, axis, 0)
    op, last = g.favourite("arg", [(op, last) for op in ("ArgMax", "ArgMin") for last in (0, 1)])
    g.add(op, [x], shape, INT64, axis=written, keepdims=int(keep), select_last_index=last)


def softmax(g):
    x = g.pick(is_filled_float)
    g.add(g.choice(["Softmax", "LogSoftmax"]), [x], axis=g.choice([-1, g.axis(x)[1]]), rounds=True)


def cumulative_sum(g):
    x = g.pick(lambda x: x.dtype in (FLOAT32, INT64))
    options = {"exclusive": g.randint(0, 1), "reverse": g.randint(0, 1)}
    g.add("CumSum", [x, g.constant(g.axis(x)[1])], rounds=True, **options)


def batch_norm(g, x=None):
    x = x or g.pick(lambda x: x.is_float and x.rank > 1)
    require(x.fixed(1))
    variance = g.constant(g.numbers.uniform(0.5, 2, x.fixed(1)), x.dtype)
    others = [g.weights([x.fixed(1)], x.dtype) for _ in range(3)]
    return g.add("BatchNormalization", [x, *others, variance], rounds=True)


def normalize(g):
    x = g.pick(is_filled_float)
    if x.rank > 2 and g.chance(0.4):
        affine = [g.weights([x.sizes[1]], x.dtype) for _ in range(2)]
        groups = [count for count in (1, 2, 3, 4) if not (x.sizes[1] % count).any()]
        if g.chance(0.5):
            g.add("GroupNormalization", [x, *affine], num_groups=g.choice(groups), epsilon=0.01, rounds=True)
        else:
            g.add("InstanceNormalization", [x, *affine], epsilon=0.01, rounds=True)
    else:
        axis = x.rank - 1 if g.chance(0.7) else g.axis(x)[0]
        affine = [g.weights(x.sizes[axis:], x.dtype) for _ in range(g.randint(1, 2))]
        g.add("LayerNormalization", [x, *affine], axis=axis, epsilon=0.01, rounds=True)


RULES = [activation] * 3 + [binary] * 3 + [reduce] * 2
RULES += [positive_function, variadic, integer, rounding, compare, cast, arg_reduce, softmax]
RULES += [cumulative_sum, batch_norm, normalize]
