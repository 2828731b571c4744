"""Views as a kernel sees them: one element at a time, or in vec4s of four along the last axis."""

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
from tallow.targets.gpu.codegen.types import VEC4
from tallow.targets.shared import strides

LANES = range(4)


def _is_multiple_of_four(size: Dim) -> bool:
    return all(factor % 4 == 0 for factor in (size.terms.values() if isinstance(size, Sym) else [size]))


def is_aligned(view: View) -> bool:
    """Whether each vec4 is a vec4 of the buffer that holds nothing else. Buffers end in spare room."""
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


class Vec4s(_Tensor):
    """A view that is moved in vec4s. Each is given by the address of its row and its first column.

    The column is a multiple of four and lies in the row. What lanes past the row's end read is
    unspecified, and they are not written.
    """

    def load(self, row: Val, column: Val) -> Val:
        return self._k.call(self._load, row, column)

    def load_or_zero(self, row: Val, column: Val, inside: Val) -> Val:
        """A float vec4, with zeros past the row's end and wherever `inside` is false. Any column will do."""
        return self._k.call(self._load_or_zero, row, column, inside)

    def store(self, row: Val, column: Val, value: Val) -> None:
        self._k.call(self._store, row, column, value)

    def _load(self, row: Val, column: Val) -> Val:
        k, view = self._k, self.view
        if (number := lone_number(view)) is not None:
            return k.vec4([k.number(number, view.dtype)] * 4)
        memory = k.memory(view.buffer, view.dtype)
        if is_aligned(view):
            return memory.load(row + column, 4)
        if view.strides[-1] == 0:
            return k.vec4([memory.load(row)] * 4)
        last, stride = k.size(view.shape[-1] - 1), k.stride(view.strides[-1])
        return k.vec4([memory.load(row + k.min(column + lane, last) * stride) for lane in LANES])

    def _load_or_zero(self, row: Val, column: Val, inside: Val) -> Val:
        k, length = self._k, self._k.size(self.view.shape[-1])
        vec4 = k.variable(0, VEC4)
        with k.when(inside & (column < length)):
            loaded = self._load(row, column)
            if not (is_aligned(self.view) and _is_multiple_of_four(self.view.shape[-1])):
                loaded = k.vec4([k.select(column + lane < length, loaded[lane], 0) for lane in LANES])
            vec4.value = loaded
        return vec4.value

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

    def narrowed(self, first: int, columns: int) -> Output:
        views = (strides.narrowed(view, len(view.shape) - 1, first, columns) for view in self.views)
        return self if columns == self.columns else Output(tuple(views), self.epilogue)

    @property
    def rows(self) -> Dim:
        return product(self.views[0].shape[:-1])

    @property
    def columns(self) -> Dim:
        return self.views[0].shape[-1]


class OutputVec4(NamedTuple):
    """A vec4 of an output before its epilogue. Its place lies in the output even if it is not `wanted`."""

    row: Val
    column: Val
    vec4: Val
    wanted: Val


class Writer:
    def __init__(self, k: Builder, output: Output) -> None:
        self._k, self._epilogue = k, formulas.as_function(output.epilogue)
        self._result, *self._operands = (Vec4s(k, view) for view in merged(output.views, keep_last=True))

    def write(self, row: Val, column: Val, vec4: Val) -> None:
        self._k.call(self._store, row, column, self._k.call(self._finish, row, column, vec4))

    def write_all(self, cells: Sequence[OutputVec4]) -> None:
        """All the epilogues come before any store, so that their loads wait for memory together."""
        k = self._k
        finished = [k.call(self._finish, cell.row, cell.column, cell.vec4) for cell in cells]
        for cell, vec4 in zip(cells, finished, strict=True):
            with k.when(cell.wanted):
                k.call(self._store, cell.row, cell.column, vec4)

    def _finish(self, row: Val, column: Val, vec4: Val) -> Val:
        at = self._k.unravel(row, self._result.view.shape[:-1])
        return self._k.by_lane(self._epilogue, vec4, *(x.load(x.address(at), column) for x in self._operands))

    def _store(self, row: Val, column: Val, vec4: Val) -> None:
        result = self._result
        result.store(result.address(self._k.unravel(row, result.view.shape[:-1])), column, vec4)


def each_vec4(k: Builder, rows: Dim, columns: Dim) -> tuple[Val, Val]:
    """Gives each thread a row and the first column of a vec4."""
    vec4s = ceil_div(columns, 4)
    row, vec4 = k.unravel(k.each_item(rows * vec4s), [rows, vec4s])
    return row, vec4 * 4
