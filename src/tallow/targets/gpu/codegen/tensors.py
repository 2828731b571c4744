"""Views as a kernel sees them: one element at a time, or in quads of four along the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tallow.ir.formula import Formula, identity
from tallow.ir.memory import View
from tallow.ir.sizes import Dim, Sym, ceil_div, product
from tallow.ir.types import INT64
from tallow.targets.gpu.codegen import formulas
from tallow.targets.gpu.codegen.builder import Builder, Val
from tallow.targets.gpu.codegen.types import QUAD
from tallow.targets.shared import strides

LANES = range(4)


def _is_multiple_of_four(size: Dim) -> bool:
    return all(factor % 4 == 0 for factor in (size.terms.values() if isinstance(size, Sym) else [size]))


def is_aligned(view: View) -> bool:
    """Whether each quad is a vec4 of the buffer that holds nothing else. Buffers end in spare room."""
    length = view.shape[-1]
    is_whole = length * view.dtype.itemsize == view.buffer.size and not any(s != 0 for s in view.strides[:-1])
    return (
        view.dtype != INT64
        and view.strides[-1] == 1
        and all(map(_is_multiple_of_four, (view.offset, *view.strides[:-1])))
        and (is_whole or _is_multiple_of_four(length))
    )


def with_unit_axis(view: View) -> View:
    return view._replace(shape=(*view.shape, 1), strides=(*view.strides, 0))


def lone_number(view: View) -> np.ndarray | None:
    """The content of a constant with one element, which comes as a word and takes no buffer."""
    value = view.buffer.value
    return value.data.reshape(()) if value and value.is_constant and value.type.size == 1 else None


class _Tensor:
    def __init__(self, k: Builder, view: View) -> None:
        self._k, self.view = k, view

    def address(self, coordinates: Sequence[Val]) -> Val:
        """Of the element at these coordinates on the leading axes."""
        address = self._k.stride(self.view.offset)
        for at, stride in zip(coordinates, self.view.strides, strict=False):
            address += at * self._k.stride(stride)
        return address


class Elements(_Tensor):
    def __getitem__(self, address: Val) -> Val:
        return self._k.memory(self.view.buffer, self.view.dtype).load(address)

    def __setitem__(self, address: Val, value: Val) -> None:
        self._k.memory(self.view.buffer, self.view.dtype).store(address, value)

    def at(self, coordinates: Sequence[Val]) -> Val:
        return self[self.address(coordinates)]


class Quads(_Tensor):
    """A view that is moved in quads. Each is given by the address of its row and its first column.

    The column is a multiple of four and lies in the row. What lanes past the row's end read is
    unspecified, and they are not written.
    """

    def load(self, row: Val, column: Val) -> Val:
        return self._k.call(self._load, row, column)

    def load_or_zero(self, row: Val, column: Val, inside: Val) -> Val:
        """A float quad, with zeros past the row's end and wherever `inside` is false. Any column will do."""
        return self._k.call(self._load_or_zero, row, column, inside)

    def store(self, row: Val, column: Val, value: Val) -> None:
        self._k.call(self._store, row, column, value)

    def _load(self, row: Val, column: Val) -> Val:
        k, view = self._k, self.view
        if (number := lone_number(view)) is not None:
            return k.quad([k.number(number, view.dtype)] * 4)
        memory = k.memory(view.buffer, view.dtype)
        if is_aligned(view):
            return memory.load(row + column, 4)
        if view.strides[-1] == 0:
            return k.quad([memory.load(row)] * 4)
        last, stride = k.size(view.shape[-1] - 1), k.stride(view.strides[-1])
        return k.quad([memory.load(row + k.min(column + lane, last) * stride) for lane in LANES])

    def _load_or_zero(self, row: Val, column: Val, inside: Val) -> Val:
        k, length = self._k, self._k.size(self.view.shape[-1])
        quad = k.variable(0, QUAD)
        with k.when(inside & (column < length)):
            loaded = self._load(row, column)
            if not (is_aligned(self.view) and _is_multiple_of_four(self.view.shape[-1])):
                loaded = k.quad([k.select(column + lane < length, loaded[lane], 0) for lane in LANES])
            quad.value = loaded
        return quad.value

    def _store(self, row: Val, column: Val, value: Val) -> None:
        k, view = self._k, self.view
        memory = k.memory(view.buffer, view.dtype)
        if is_aligned(view):
            memory.store(row + column, value)
            return
        length, stride = k.size(view.shape[-1]), k.stride(view.strides[-1])
        for lane in LANES:
            with k.when(column + lane < length):
                memory.store(row + (column + lane) * stride, value[lane])


def in_memory_order(views: Sequence[View]) -> list[View]:
    """Merged, with their axes in the first one's memory order."""
    order = strides.memory_order(views[0])
    return merged([view.permuted(order) for view in views], keep_last=False)


def merged(views: Sequence[View], *, keep_last: bool) -> list[View]:
    """Views of one shape with as few axes as they can have together, and at least one."""
    rank = len(views[0].shape)
    groups = strides.joint_groups(views, range(rank - keep_last)) + [[rank - 1]] * keep_last
    result = strides.regrouped(views, groups or [[]])
    assert result is not None
    return result


class Output(NamedTuple):
    """A result with its epilogue. `views` are the result and the epilogue's operands, all of one shape.

    A row is a position, in C order, on all axes but the last.
    """

    views: tuple[View, ...]
    epilogue: Formula

    @staticmethod
    def plain(view: View) -> Output:
        return Output((view,), identity(view.dtype))

    @property
    def rows(self) -> Dim:
        return product(self.views[0].shape[:-1])

    @property
    def columns(self) -> Dim:
        return self.views[0].shape[-1]


class OutputQuad(NamedTuple):
    """A quad of an output before its epilogue. Its place lies in the output even if it is not `wanted`."""

    row: Val
    column: Val
    quad: Val
    wanted: Val


class Writer:
    def __init__(self, k: Builder, output: Output) -> None:
        self._k, self._epilogue = k, formulas.as_function(output.epilogue)
        self._result, *self._operands = (Quads(k, view) for view in merged(output.views, keep_last=True))

    def write(self, row: Val, column: Val, quad: Val) -> None:
        self._k.call(self._store, row, column, self._k.call(self._finish, row, column, quad))

    def write_all(self, cells: Sequence[OutputQuad]) -> None:
        """All the epilogues come before any store, so that their loads wait for memory together."""
        k = self._k
        finished = [k.call(self._finish, cell.row, cell.column, cell.quad) for cell in cells]
        for cell, quad in zip(cells, finished, strict=True):
            with k.when(cell.wanted):
                k.call(self._store, cell.row, cell.column, quad)

    def _finish(self, row: Val, column: Val, quad: Val) -> Val:
        at = self._k.unravel(row, self._result.view.shape[:-1])
        return self._k.by_lane(self._epilogue, quad, *(x.load(x.address(at), column) for x in self._operands))

    def _store(self, row: Val, column: Val, quad: Val) -> None:
        result = self._result
        result.store(result.address(self._k.unravel(row, result.view.shape[:-1])), column, quad)


def each_quad(k: Builder, rows: Dim, columns: Dim) -> tuple[Val, Val]:
    """Gives each thread a row and the first column of a quad."""
    quads = ceil_div(columns, 4)
    row, quad = k.unravel(k.each_item(rows * quads), [rows, quads])
    return row, quad * 4
