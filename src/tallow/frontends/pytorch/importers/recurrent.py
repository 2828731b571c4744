"""`torch.nn`'s LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Callable

from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.pytorch.importers.products import linear
from tallow.frontends.pytorch.registry import importer, unsupported
from tallow.ir.formula import Formula, Term, scalar
from tallow.ir.graph import Value
from tallow.ops.compose import arithmetic, slicing
from tallow.ops.compose.activations import at_least_term
from tallow.ops.recurrent import Cell, Recurrence

_FUNCTIONS: dict[str, Callable[[Term], Term]] = {
    "sigmoid": lambda x: scalar("sigmoid", x),
    "tanh": lambda x: scalar("tanh", x),
    "relu": lambda x: at_least_term(x, 0),
}
_GATE_ORDER = {"lstm": (0, 3, 1, 2), "gru_linear": (1, 0, 2), "rnn": (0,)}  # Ours, by PyTorch's positions.


def _layer(
    g: ImportContext, op: Recurrence, x: Value, states: list[Value], parameters: list[list[Value]]
) -> tuple[Value, ...]:
    """`parameters` has for each direction its two weights, and perhaps its two biases."""
    order, directions, hidden = _GATE_ORDER[op.cell], len(parameters), states[0].shape[2]

    def joined(position: int) -> Value:
        parts = [slicing.split(g, each[position], 0, [hidden] * len(order)) for each in parameters]
        return g.concat([gates[at] for gates in parts for at in order], 0)

    width, bias = len(order) * hidden, None
    extras = slicing.full(g, (directions, int(op.cell == "gru_linear"), hidden), 0, x.dtype)
    if len(parameters[0]) == 4:
        inner = g.reshape(joined(3), (directions, len(order), hidden))
        if op.cell == "gru_linear":  # The candidate's bias is reset with its product.
            inner, extras = g.concat([g.slice(inner, 1, 0, 2), extras], 1), g.slice(inner, 1, 2, 1)
        bias = arithmetic.add(g, joined(2), g.reshape(inner, (directions * width,)))
    gates = g.reshape(linear(g, x, joined(0), bias), (*x.shape[:2], directions, width))
    weights = arithmetic.swap_last(g, g.reshape(joined(1), (directions, width, hidden)))
    every, *last = g.apply_many(op, gates, weights, extras, *states)
    return g.reshape(every, (*x.shape[:2], directions * hidden)), *last


def _network(name: str, cell: Cell, *functions: str) -> None:
    @importer(f"{name}.input")
    def run(
        g: ImportContext, x: Value, hx: Value | list[Value], params: list[Value], has_biases: bool,
        num_layers: int, dropout: float, train: bool, bidirectional: bool, batch_first: bool,
    ) -> list[Value]:  # fmt: skip
        directions, count = 1 + bidirectional, 4 if has_biases else 2
        if (train and dropout) or len(params) != num_layers * directions * count:
            raise unsupported("a recurrent layer with projections, or with dropout in training mode,")
        op = Recurrence(cell, tuple(Formula.trace(_FUNCTIONS[each], [x.dtype]) for each in functions))
        x, lasts = g.transpose(x, (1, 0, 2)) if batch_first else x, []
        for first in range(0, num_layers * directions, directions):
            states = [g.slice(each, 0, first, directions) for each in (hx if isinstance(hx, list) else [hx])]
            parameters = [params[at * count :][:count] for at in range(first, first + directions)]
            x, *last = _layer(g, op, x, states, parameters)
            lasts.append(last)
        x = g.transpose(x, (1, 0, 2)) if batch_first else x
        return [x, *(g.concat(parts, 0) for parts in zip(*lasts, strict=True))]


_network("lstm", "lstm", "sigmoid", "tanh", "tanh")
_network("gru", "gru_linear", "sigmoid", "tanh")
_network("rnn_tanh", "rnn", "tanh")
_network("rnn_relu", "rnn", "relu")
