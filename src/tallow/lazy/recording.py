"""Records an op: checks its shapes on the spot, and remembers who asked."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from tallow.ir.errors import InputError, ShapeError, TallowError
from tallow.ir.facts import SizeFacts
from tallow.ir.sizes import static
from tallow.ir.types import TensorType
from tallow.lazy import evaluation
from tallow.lazy.arguments import MOST_AXES
from tallow.lazy.cells import Cell, Operand, Recipe, kind_of
from tallow.lazy.evaluation import FIRST_INSPECTED_DEPTH
from tallow.lazy.sites import Site, calling_site, origin_at
from tallow.ops.builder import GraphBuilder

AnyCell = TypeVar("AnyCell", bound=Cell)
Type = tuple[np.dtype, tuple[int, ...]]

_MOST_KNOWN_TYPES = 8192
_known_types: dict[tuple, Type] = {}


def record(recipe: Recipe, first: AnyCell, *others: Operand) -> AnyCell:
    key: list[Any] = [recipe, first._type]
    device, depth, tracing = first._device, first._depth, first._tracing
    for operand in others:
        if isinstance(operand, Cell):
            key.append(operand._type)
            if operand._depth > depth:
                depth = operand._depth
            if operand._tracing:
                tracing = operand._tracing
            if operand._device is not device:
                raise InputError(
                    f"{kind_of(recipe)} got tensors on both {device.name} and {operand._device.name}",
                    remedy="move one of them, or the module, with .to(device)",
                )
        else:
            key.append(operand if type(operand) is int else type(operand))
    operands, site = (first, *others), calling_site()
    type_ = _known_types.get(tuple(key)) or _infer(tuple(key), operands, site)
    result = type(first)(type_, device, None, (recipe, operands, site), depth + 1, tracing)
    if depth + 1 >= FIRST_INSPECTED_DEPTH:
        evaluation.relieve(result)
    return result


def record_source(kind: type[AnyCell], device: Any, recipe: Recipe, *operands: np.generic | int) -> AnyCell:
    """For an op that reads no tensor."""
    key, site = (recipe, *[each if type(each) is int else type(each) for each in operands]), calling_site()
    return kind(
        _known_types.get(key) or _infer(key, operands, site), device, None, (recipe, operands, site), 1
    )


def _infer(key: tuple, operands: tuple[Operand, ...], site: Site) -> Type:
    recipe, g = key[0], GraphBuilder(SizeFacts())
    given = [
        g.input("", TensorType(*each._type) if isinstance(each, Cell) else TensorType(each.dtype, ()))
        if isinstance(each, Cell | np.generic)
        else each
        for each in operands
    ]
    try:
        result = recipe[0](g, *recipe[1:], *given)
    except TallowError as error:
        error.origin = origin_at(site, kind_of(recipe))
        raise
    shape = static(result.shape)
    if len(shape) > MOST_AXES or math.prod(filter(None, shape)) * result.dtype.itemsize >= 1 << 62:
        cause = f"no tensor can have the shape {list(shape)}"
        raise ShapeError(
            cause, remedy="use fewer axes or smaller sizes", origin=origin_at(site, kind_of(recipe))
        )
    if len(_known_types) >= _MOST_KNOWN_TYPES:
        _known_types.clear()
    _known_types[key] = type_ = result.dtype, shape
    return type_
