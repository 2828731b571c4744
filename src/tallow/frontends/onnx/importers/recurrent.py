"""RNN, GRU and LSTM. The input's share of every gate is one matrix product, ahead of the recurrence."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from tallow.frontends.common.importers import Flag, Floats
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import MICROSOFT, importer
from tallow.ir.formula import Formula, Term, scalar, where
from tallow.ir.graph import Value
from tallow.ir.sizes import Dim
from tallow.ir.types import INT32
from tallow.ops.builder import constant
from tallow.ops.compose.activations import at_least_term, clip_term, softplus_term
from tallow.ops.compose.arithmetic import add, matmul, swap_last
from tallow.ops.compose.quantized import integer_matmul, moved_to, zero_point
from tallow.ops.compose.slicing import full
from tallow.ops.compose.windows import fixed_shape
from tallow.ops.quantized import INT8, DynamicQuantize
from tallow.ops.recurrent import GATES, Cell, QuantizedRecurrence, Recurrence

Direction = Literal["forward", "reverse", "bidirectional"]
Names = tuple[str, ...]

# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Term], tuple[float, ...]]] = {
    "relu": (lambda x: at_least_term(x, 0), ()),
    "tanh": (lambda x: scalar("tanh", x), ()),
    "sigmoid": (lambda x: scalar("sigmoid", x), ()),
    "affine": (lambda x, a, b: x * a + b, (1.0, 0.0)),
    "leakyrelu": (lambda x, a: where(x < 0, x * a, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: where(x > a, x, 0), (1.0,)),
    "scaledtanh": (lambda x, a, b: a * scalar("tanh", x * b), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: clip_term(x * a + b, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, a: where(x < 0, a * scalar("expm1", x), x), (1.0,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (softplus_term, ()),
}
_USUAL = {1: ("Tanh",), 3: ("Sigmoid", "Tanh"), 4: ("Sigmoid", "Tanh", "Tanh")}


class Settings(NamedTuple):
    """The attributes that the three ops share."""

    activations: Names
    alphas: Floats
    betas: Floats
    clip: float | None
    direction: Direction
    hidden_size: int | None
    layout: int


def _formulas(g: ImportContext, cell: Cell, settings: Settings, dtype: np.dtype) -> list[tuple[Formula, ...]]:
    """The activations of each direction."""
    usual, directions = _USUAL[GATES[cell]], 1 + (settings.direction == "bidirectional")
    names = settings.activations or usual * directions
    if len(names) != len(usual) * directions and (cell, len(names)) != ("rnn", 2):  # RNN's default has two.
        raise g.invalid(f"it lists {len(names)} activations, where it takes {len(usual) * directions}")
    supplies: list[Iterator[float]] = [iter(settings.alphas), iter(settings.betas)]

    def trace(position: int, name: str) -> Formula:
        if name.lower() not in _ACTIVATIONS:
            raise g.invalid(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        # The cell state, which an LSTM's third activation takes, is no gate and is not clipped.
        # A negative bound is onnxruntime's way to say that there is none.
        limit = settings.clip if position % len(usual) < 2 and (settings.clip or 0) >= 0 else None
        return Formula.trace(
            lambda x: function(x if limit is None else clip_term(x, -limit, limit), *numbers), [dtype]
        )

    formulas = [trace(position, name) for position, name in enumerate(names)]
    return [tuple(formulas[i * len(usual) :][: len(usual)]) for i in range(directions)]


class _Scales(NamedTuple):
    """Of 8-bit weights: one for each direction, or for each of its columns."""

    scale: Value
    zero: Value

    def spread(self, g: ImportContext, directions: int, width: Dim) -> list[Value]:
        for each in self:
            if fixed_shape(g, each).shape not in ((directions,), (directions, width)):
                raise g.invalid(f"the scales or zero points {each.type} don't fit {[directions, width]}")
        return [
            g.expand(g.reshape(each, (directions, width if each.rank > 1 else 1)), (directions, width))
            for each in self
        ]


def _quantized_product(g: ImportContext, x: Value, matrix: Value, scale: Value, zero: Value) -> Value:
    levels, x_scale, x_zero = g.apply_many(DynamicQuantize(), x)
    scale, zero = (g.reshape(each, matrix.shape[1:]) for each in (scale, zero))
    sums = integer_matmul(g, levels, matrix, x_zero, zero)
    return g.pointwise(lambda y, a, b: y.cast(a.dtype) * (a * b), sums, x_scale, scale)


def _layer(
    g: ImportContext,
    cell: Cell,
    settings: Settings,
    tensors: tuple[Value, Value, Value],
    bias: Value | None,
    lengths: Value | None,
    states: list[Value | None],
    peepholes: Value | None = None,
    scales: tuple[_Scales, _Scales] | None = None,
) -> tuple[Value, ...]:
    for tensor in tensors:
        g.expect_rank(tensor, 3)
    x, weight, recurrent = tensors[0], fixed_shape(g, tensors[1]), fixed_shape(g, tensors[2])
    formulas, hidden = _formulas(g, cell, settings, x.dtype), recurrent.shape[2]
    directions, width = len(formulas), GATES[cell] * hidden
    if settings.hidden_size not in (None, hidden) or weight.shape[:2] != (directions, width):
        described = f"hidden_size={settings.hidden_size} and direction={settings.direction!r}"
        raise g.invalid(f"the weights {weight.type} and {recurrent.type} don't fit {described}")
    batch = x.shape[0 if settings.layout else 1]

    def by_layout(value: Value) -> Value:
        return g.transpose(value, (1, 0, *range(2, value.rank))) if settings.layout else value

    extras = constant(np.zeros((directions, 0, hidden), x.dtype))
    if peepholes is not None:
        extras = g.reshape(peepholes, (directions, 3, hidden))
    if cell == "gru_linear":
        extras = full(g, (directions, 1, hidden), 0, x.dtype)
    if bias is not None:
        bias = g.reshape(bias, (directions, 2, width))
        own, other = g.slice(bias, 1, 0, 1), g.slice(bias, 1, 1, 1)
        if cell == "gru_linear":
            extras = g.slice(other, 2, 2 * hidden, hidden)
            other = g.concat([g.slice(other, 2, 0, 2 * hidden), full(g, extras.shape, 0, x.dtype)], 2)
        bias = g.reshape(add(g, own, other), (directions * width,))
    matrix, kind = swap_last(g, g.reshape(weight, (directions * width, weight.shape[2]))), Recurrence
    if scales:
        gates, kind = (
            _quantized_product(g, x, matrix, *scales[0].spread(g, directions, width)),
            QuantizedRecurrence,
        )
        scale, zero = scales[1].spread(g, directions, width)
        recurrent, zero = (moved_to(g, each, INT8) for each in (recurrent, zero_point(g, recurrent, zero)))
        rows = [g.reshape(g.cast(each, x.dtype), (directions, 4, hidden)) for each in (scale, zero)]
        extras = g.concat([extras, *rows], 1)
    else:
        gates = matmul(g, x, matrix)
    gates = add(g, gates, bias)
    gates = by_layout(g.reshape(gates, (*x.shape[:2], directions, width)))
    first = [
        by_layout(state) if state else full(g, (directions, batch, hidden), 0, x.dtype) for state in states
    ]
    inputs, ragged = [swap_last(g, recurrent), extras, *first], [g.cast(lengths, INT32)] if lengths else []

    op = kind(cell, formulas[0], settings.direction == "reverse", bool(ragged))
    if formulas[0] == formulas[-1]:
        every, *last = g.apply_many(op, gates, *inputs, *ragged)
    else:
        op.infer(g.facts, *(each.type for each in (gates, *inputs, *ragged)))
        ways = [
            g.apply_many(
                kind(cell, own_formulas, bool(way), bool(ragged)),
                g.slice(gates, 2, way, 1),
                *(g.slice(each, 0, way, 1) for each in inputs),
                *ragged,
            )
            for way, own_formulas in enumerate(formulas)
        ]
        every, *last = (g.concat(pair, 0 if i else 2) for i, pair in enumerate(zip(*ways, strict=True)))
    return by_layout(every) if settings.layout else g.transpose(every, (0, 2, 1, 3)), *map(by_layout, last)


@importer("RNN", "GRU")
def rnn_or_gru(
    g: ImportContext,
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    activations: Names = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> tuple[Value, ...]:
    cell: Cell = "rnn" if g.step.origin.kind == "RNN" else "gru_linear" if linear_before_reset else "gru"
    if cell == "rnn" and linear_before_reset:
        raise g.invalid("the attribute 'linear_before_reset' is not supported")
    settings = Settings(activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout)
    return _layer(g, cell, settings, (x, weight, recurrent), bias, lengths, [initial_h])


@importer("LSTM")
def lstm(
    g: ImportContext,
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Names = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Flag = 0,
    layout: Flag = 0,
    output_sequence: int = 0,
) -> tuple[Value, ...]:
    settings = Settings(activations, activation_alpha, activation_beta, clip, direction, hidden_size, layout)
    cell: Cell = "lstm_coupled" if input_forget else "lstm"
    return _layer(g, cell, settings, (x, weight, recurrent), bias, lengths, [initial_h, initial_c], peepholes)


@importer("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    g: ImportContext,
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *parameters: Value,
    activations: Names = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Flag = 0,
) -> tuple[Value, ...]:
    if len(parameters) != 4:
        raise g.invalid("each of its two weights needs scales and zero points")
    for each in (weight, recurrent):
        g.expect_rank(each, 3)
    settings = Settings(activations, activation_alpha, activation_beta, clip, direction, hidden_size, 0)
    tensors, scales = (
        (x, swap_last(g, weight), swap_last(g, recurrent)),
        (_Scales(*parameters[:2]), _Scales(*parameters[2:])),
    )
    cell: Cell = "lstm_coupled" if input_forget else "lstm"
    return _layer(g, cell, settings, tensors, bias, lengths, [initial_h, initial_c], peepholes, scales)
