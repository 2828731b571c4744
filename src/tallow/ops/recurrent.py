"""The part of a recurrent layer that has to go step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tallow.ir.formula import Formula
from tallow.ir.graph import Op
from tallow.ir.guards import SizeFacts, equal
from tallow.ir.sizes import Dim, Shape
from tallow.ir.types import INT32, TensorType
from tallow.ops.movement import index_error
from tallow.ops.quantized import INT8, DynamicQuantize

# A "gru" resets the state before it is multiplied, and a "gru_linear" resets the product. In an
# "lstm_coupled" the forget gate is one minus the input gate.
Cell = Literal["rnn", "gru", "gru_linear", "lstm", "lstm_coupled"]
GATES: dict[str, int] = {"rnn": 1, "gru": 3, "gru_linear": 3, "lstm": 4, "lstm_coupled": 4}
PARAMETER_ROWS = 8  # Among the extras of a `QuantizedRecurrence`.
Activate = Callable[[Formula, Any], Any]


class Recurrence(Op):
    """Gates are in ONNX's order: update, reset, candidate; or input, output, forget, candidate.

    Inputs: the input's share of the gates with their biases [time, batch, directions, gates * hidden];
    weights [directions, hidden, gates * hidden]; `extras` [directions, count, hidden], which are an
    LSTM's three peepholes if it has them, or the bias that a "gru_linear" resets; the first hidden
    state, and an LSTM's cell state, as [directions, batch, hidden]; and, if `ragged`, int32 lengths.

    Outputs: every hidden state [time, batch, directions, hidden], then the last states. All are zero
    beyond a sequence's length, and an empty sequence's last states are zero too.
    """

    cell: Cell
    activations: tuple[Formula, ...]
    reverse: bool = False  # Of the first direction; a second one goes the other way.
    ragged: bool = False

    @property
    def states(self) -> int:
        return 2 if GATES[self.cell] == 4 else 1

    def infer(
        self, facts: SizeFacts, gates: TensorType, weights: TensorType, extras: TensorType, *rest: TensorType
    ) -> tuple[TensorType, ...]:
        (time, batch, directions, _), hidden = gates.shape, weights.shape[1]

        def require(what: str, x: TensorType, dtype: np.dtype, shape: Shape) -> None:
            if x.rank != len(shape) or x.dtype != dtype:
                raise facts.error(f"{what} should be {TensorType(dtype, shape)}, not {x}")
            for size, wanted in zip(x.shape, shape, strict=True):
                facts.require(equal(size, wanted), what + " should have the shape {}, not {}", shape, x.shape)

        width = GATES[self.cell] * hidden
        require("the gates", gates, gates.dtype, (time, batch, directions, width))
        require("the recurrent weights", weights, self._weight_dtype(gates), (directions, hidden, width))
        require("the peepholes", extras, gates.dtype, (directions, extras.shape[1], hidden))
        state = gates.with_shape((directions, batch, hidden))
        for given in rest[: self.states]:
            require("the initial state", given, *state)
        if self.ragged:
            require("the sequence lengths", rest[-1], INT32, (batch,))
        return gates.with_shape((time, batch, directions, hidden)), *[state] * self.states

    def _weight_dtype(self, gates: TensorType) -> np.dtype:
        return gates.dtype

    def _products(
        self, state: np.ndarray, weights: np.ndarray, extras: np.ndarray
    ) -> tuple[np.ndarray, list]:
        """The state's share of all the gates in one direction, and the extras that the cell takes."""
        return state @ weights, list(extras)

    def reset(self, activate: Activate, gate: Any, hidden: Any) -> Any:
        """What a "gru" multiplies by its candidate's weights."""
        return activate(self.activations[0], gate) * hidden

    def advance(
        self, activate: Activate, given: Sequence, products: Sequence, extras: Sequence, states: Sequence
    ) -> list:
        """The next states from each gate's two shares, for arrays and for generated values alike."""
        f, *others = (lambda x, formula=formula: activate(formula, x) for formula in self.activations)
        gates = [a + b for a, b in zip(given, products, strict=True)]
        if self.cell == "rnn":
            return [f(gates[0])]
        if self.states == 1:
            candidate = gates[2] if self.cell == "gru" else given[2] + f(gates[1]) * (products[2] + extras[0])
            keep = f(gates[0])
            return [(1 - keep) * others[0](candidate) + keep * states[0]]

        def gate(index: int, cell: Any) -> Any:
            return f(gates[index] + extras[index] * cell if len(extras) else gates[index])

        admit = gate(0, states[1])
        keep = 1 - admit if self.cell == "lstm_coupled" else gate(2, states[1])
        cell = keep * states[1] + admit * others[0](gates[3])
        return [gate(1, cell) * others[1](cell), cell]

    def reference(
        self, gates: np.ndarray, weights: np.ndarray, extras: np.ndarray, *rest: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        (time, batch, directions, _), count = gates.shape, GATES[self.cell]
        lengths = rest[-1] if self.ragged else np.full(batch, time)
        for length in lengths[(lengths < 0) | (lengths > time)]:
            raise index_error(int(length), time + 1)
        every = np.zeros((time, batch, directions, weights.shape[1]), gates.dtype)
        last = np.array(rest[: self.states])
        with np.errstate(all="ignore"):
            for direction, step in np.ndindex(directions, lengths.max(initial=0)):
                rows = np.flatnonzero(lengths > step)
                at = lengths[rows] - 1 - step if direction != self.reverse else step
                states, parts = last[:, direction, rows], np.split(weights[direction], count, -1)
                given = np.split(gates[at, rows, direction], count, -1)
                shares, own = self._products(states[0], weights[direction], extras[direction])
                products = np.split(shares, count, -1)
                if self.cell == "gru":
                    products[2] = self.reset(Formula.evaluate, given[1] + products[1], states[0]) @ parts[2]
                following = self.advance(Formula.evaluate, given, products, own, list(states))
                last[:, direction, rows], every[at, rows, direction] = following, following[0]
        last[:, :, lengths == 0] = 0
        return every, *last

    def flops(self, output: TensorType, gates: TensorType, *others: TensorType) -> Dim:
        return 2 * gates.size * output.shape[-1]


class QuantizedRecurrence(Recurrence):
    """An LSTM with int8 weights, by which each sequence's state is multiplied as `DynamicQuantize` gives it.

    After any peepholes, `extras` has the scales of each gate's weights, and then their zero points.
    """

    def _weight_dtype(self, gates: TensorType) -> np.dtype:
        assert GATES[self.cell] == 4
        return INT8

    def _products(
        self, state: np.ndarray, weights: np.ndarray, extras: np.ndarray
    ) -> tuple[np.ndarray, list]:
        scales, zeros = extras[-PARAMETER_ROWS:].reshape(2, -1)
        centred, shares = weights - zeros.astype(np.float64), []
        for levels, scale, zero in map(DynamicQuantize().reference, state):
            shares.append(
                ((levels - zero.astype(np.float64)) @ centred).astype(scale.dtype) * (scales * scale)
            )
        return np.array(shares), list(extras[:-PARAMETER_ROWS])
