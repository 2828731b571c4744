"""Sequences and optionals.

A sequence whose length the graph knows is a list of values, and costs nothing when it runs. One whose
tensors have one shape is a `Stack`. Any other is a `Slot`: a list of arrays that only the call holds, and
that Python works on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tallow.errors import InputError, over_limit
from tallow.frontends.common.importers import Flag
from tallow.frontends.common.limits import MAX_PARTS
from tallow.frontends.common.lowering import ImportContext, OnHost
from tallow.frontends.common.slots import SEQUENCES, ArrayList, Slot, stacked
from tallow.frontends.common.stacks import Growing, Stack, as_row, extended, joined_rows
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.program import TensorInfo
from tallow.ir.sizes import is_static, static
from tallow.ir.types import STRING
from tallow.ops.builder import constant
from tallow.ops.compose import slicing
from tallow.ops.compose.arithmetic import drop_axes

Tensors = list[Value] | Stack | Growing | Slot
_NOTE = "a host step where the length or position depends on data, and the tensors differ in shape"
_MAX_PLANNED_PARTS = 1024


def _listed(items: Any) -> Any:
    if not isinstance(items, SEQUENCES):
        raise InputError("its first input is not a sequence", remedy="give it a list of arrays")
    return items


def _place(items: list[Any], position: np.ndarray | None, *, inserting: bool = False) -> int:
    count, last = len(_listed(items)), len(items) - (not inserting)
    index = last if position is None else position.item()
    if not -count <= index <= last:
        raise InputError(f"position {index} is outside a sequence of {count}", remedy="check the position")
    return index + count if index < 0 else index


def _at(items: list[Any], position: np.ndarray) -> Any:
    return items[_place(items, position)]


def _inserted(items: list[Any], item: Any, position: np.ndarray | None = None) -> list[Any]:
    if item is None or isinstance(item, (*SEQUENCES, Stack, Growing)):
        raise InputError("a sequence can only hold tensors", remedy="insert a tensor")
    index = _place(items, position, inserting=True)
    longer = list(items)
    longer.insert(index, item)
    return longer


def _appended(items: Any, item: Any) -> ArrayList:
    if isinstance(items, ArrayList) and isinstance(item, np.ndarray):
        return items.appended(item)
    return ArrayList(_inserted(items, item))


def _erased(items: list[Any], position: np.ndarray | None = None) -> list[Any]:
    index = _place(items, position)
    return [item for at, item in enumerate(items) if at != index]


def _now_or_later(g: ImportContext, edit: Callable[..., Any], *inputs: Any, position: Value | None) -> Any:
    if isinstance(inputs[0], Slot | Stack | Growing) or not (position is None or position.is_constant):
        return OnHost(edit)
    result = edit(*inputs, position and position.data)
    if isinstance(result, list) and len(result) > MAX_PARTS:
        raise over_limit("a sequence is too long", MAX_PARTS)
    return result


@importer("SequenceEmpty", runs="plan")
def sequence_empty(g: ImportContext, *, dtype: int = 1) -> list[Value]:
    return []


@importer("SequenceConstruct", runs="plan")
def sequence_construct(g: ImportContext, first: Value, *others: Value) -> list[Value]:
    return [first, *others]


@importer("SequenceAt", runs="plan", note=_NOTE, takes_containers=True)
def sequence_at(g: ImportContext, items: Tensors, position: Value) -> Any:
    if isinstance(position, Value) and position.type.size == 1 and position.dtype.kind == "i":
        rows = items.rows if isinstance(items, Stack) else None
        if g.is_body and items and isinstance(items, list) and not position.is_constant:
            rows = joined_rows(g, [as_row(g, item) for item in items])  # Once, ahead of the loop.
        if rows:
            return slicing.take(g, rows, g.reshape(position, ()), 0)
    return _now_or_later(g, _at, items, position=position)


@importer("SequenceInsert", runs="plan", note=_NOTE, takes_containers=True)
def sequence_insert(g: ImportContext, items: Tensors, item: Value, position: Value | None = None) -> Any:
    if position is None and isinstance(items, Slot | Stack | Growing):
        return (isinstance(item, Value) and extended(g, items, as_row(g, item))) or OnHost(_appended)
    return _now_or_later(g, _inserted, items, item, position=position)


@importer("SequenceErase", runs="plan", note=_NOTE, takes_containers=True)
def sequence_erase(g: ImportContext, items: Tensors, position: Value | None = None) -> Any:
    return _now_or_later(g, _erased, items, position=position)


@importer("SequenceLength", runs="plan", note=_NOTE, takes_containers=True)
def sequence_length(g: ImportContext, items: Tensors) -> Value | OnHost:
    if isinstance(items, Stack):
        return g.sizes(items.rows.shape[0])
    if isinstance(items, Slot | Growing):
        return OnHost(lambda items: np.array(len(_listed(items)), np.int64), [()])
    return g.sizes(len(_listed(items)))


@importer("ConcatFromSequence", note=_NOTE, takes_containers=True)
def concat_from_sequence(
    g: ImportContext, items: Tensors, *, axis: int, new_axis: Flag = 0
) -> Value | OnHost:
    if isinstance(items, Stack):
        rows, remedy = items.rows, "give it at least one tensor"
        g.facts.require(at_least(rows.shape[0], 1), "the sequence is empty", remedy=remedy)
        y = slicing.move_axis(g, rows, 0, axis := g.axis(axis, rows.rank - 1 + new_axis))
        return (
            y
            if new_axis
            else g.reshape(y, (*y.shape[:axis], y.shape[axis] * y.shape[axis + 1], *y.shape[axis + 2 :]))
        )
    if isinstance(items, Slot | Growing) or not all(isinstance(item, Value) for item in _listed(items)):
        return OnHost(lambda items: (stacked if new_axis else np.concatenate)(list(_listed(items)), axis))
    if not items:
        raise g.facts.error("the sequence is empty", "give it at least one tensor")
    axis = g.axis(axis, items[0].rank + new_axis)
    parts = [g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) if new_axis else x for x in items]
    return g.concat(parts, axis)


def _lengths(size: int, split: np.ndarray | None) -> list[int]:
    if split is not None and split.ndim:
        lengths = split.tolist()
    else:
        each = 1 if split is None else int(split)
        if each > 0 and size // each > 16 * MAX_PARTS:
            raise over_limit("a sequence is too long", 16 * MAX_PARTS)
        lengths = [each] * (size // each) + [size % each] * bool(size % each) if each > 0 else [-1]
    if min(lengths, default=0) < 0 or sum(lengths) != size:
        raise InputError(f"can't split an axis of size {size} by {split}", remedy="check the lengths")
    return lengths


@importer("SplitToSequence", note=_NOTE)
def split_to_sequence(
    g: ImportContext, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: Flag = 1
) -> list[Value] | Stack | OnHost:
    axis = g.axis(axis, x.rank)
    # The standard ignores `keepdims` beside a `split`, but PyTorch exports `unbind` with a split of 1.
    drops = not keepdims and (split is None or (not split.rank and g.ints(split) == [1]))

    def run(x: np.ndarray, split: np.ndarray | None = None) -> list[np.ndarray]:
        lengths = _lengths(x.shape[axis], split)
        parts = np.split(x, np.cumsum(lengths, dtype=np.int64), axis)[:-1]
        return [part.squeeze(axis) for part in parts] if drops else parts

    size = x.shape[axis]
    each = 1 if split is None else g.ints(split)[0] if split.is_constant and not split.rank else 0
    is_long = each > 0 and not (isinstance(size, int) and size <= each * _MAX_PLANNED_PARTS)
    if is_long and x.dtype != STRING and g.facts.decide(equal(size % each, 0), guess=True):
        parts = (size // each,) if drops else (size // each, each)
        return Stack(
            slicing.move_axis(g, g.reshape(x, (*x.shape[:axis], *parts, *x.shape[axis + 1 :])), axis, 0)
        )
    if split is not None and split.rank and g.is_known(split):
        lengths = g.dims(split)
    elif is_static([x.shape[axis]]) and (split is None or split.is_constant):
        lengths = list(_lengths(static([x.shape[axis]])[0], None if split is None else split.data))
    else:
        return OnHost(run)
    if len(lengths) > _MAX_PLANNED_PARTS:
        return OnHost(run)
    return [drop_axes(g, part, [axis] * drops) for part in slicing.split(g, x, axis, lengths)]


@importer("Optional", runs="plan", takes_containers=True)
def optional(g: ImportContext, x: Any = None, *, type: TensorInfo | None = None) -> Any:
    return x


@importer("OptionalHasElement", runs="plan", takes_containers=True)
def optional_has_element(g: ImportContext, x: Any = None) -> Value:
    return constant(x is not None)


@importer("OptionalGetElement", runs="plan", takes_containers=True)
def optional_get_element(g: ImportContext, x: Any) -> Any:
    if x is None:
        raise InputError("the optional is empty", remedy="feed a value for it")
    return x
