"""Records an op: checks its shapes on the spot, and remembers who asked."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from tallow.driver.device import Device
from tallow.errors import InputError, ShapeError, TallowError
from tallow.ir.guards import SizeFacts
from tallow.ir.sizes import static
from tallow.ir.types import TensorType
from tallow.lazy import evaluation, in_place
from tallow.lazy.arguments import MAX_AXES
from tallow.lazy.cells import ELEMENTWISE, Cell, Operand, Recipe, kind_of
from tallow.lazy.evaluation import FIRST_INSPECTED_DEPTH
from tallow.lazy.sites import Site, calling_site, origin_at
from tallow.ops.builder import GraphBuilder
from tallow.support.lru import Fifo

AnyCell = TypeVar("AnyCell", bound=Cell)
Type = tuple[np.dtype, tuple[int, ...]]

# By the recipe and, for each operand, a tensor's type, a number's class, a size or None.
_known_types: Fifo[Type] = Fifo(8192)


def record(recipe: Recipe, first: AnyCell, *others: Operand) -> AnyCell:
    key: list[Any] = [recipe, first._type]
    device, depth, tracing = first._device, first._depth, first._tracing
    if first._overwritten:
        in_place.warn_of_read(first)
    for operand in others:
        if isinstance(operand, Cell):
            key.append(operand._type)
            if operand._depth > depth:
                depth = operand._depth
            if operand._tracing:
                tracing = operand._tracing
            if operand._overwritten:
                in_place.warn_of_read(operand)
            if operand._device is not device:
                raise InputError(
                    f"{kind_of(recipe)} got tensors on both {device.name} and {operand._device.name}",
                    remedy="move one of them, or the module, with .to(device)",
                )
        else:
            key.append(operand if operand is None or type(operand) is int else type(operand))
    device.recorded_ops += 1
    operands, site = (first, *others), calling_site()
    type_ = _known_types.get(tuple(key)) or _infer(tuple(key), site)
    result = type(first)(type_, device, None, (recipe, operands, site), depth + 1, tracing)
    if depth + 1 >= FIRST_INSPECTED_DEPTH:
        evaluation.bound_backlog(result)
    return result


def record_source(
    kind: type[AnyCell], type_: Type, device: Device, recipe: Recipe, *operands: np.generic | int
) -> AnyCell:
    """For an op that reads no tensor."""
    device.recorded_ops += 1
    return kind(_possible(type_), device, None, (recipe, operands, calling_site()), 1)


def _infer(key: tuple, site: Site) -> Type:
    try:
        type_ = _possible(_elementwise_type(key) or _built_type(key))
    except TallowError as error:
        error.origin = origin_at(site, kind_of(key[0]))
        raise
    return _known_types.put(key, type_)


def _elementwise_type(key: tuple) -> Type | None:
    """The usual op at a new size, which has to build nothing."""
    shapes = {each[1] for each in key[1:] if type(each) is tuple}
    if key[0][0] not in ELEMENTWISE or len(shapes) > 1:
        return None
    single = key[0], *[(each[0], ()) if type(each) is tuple else each for each in key[1:]]
    known = _known_types.get(single) or _known_types.put(single, _built_type(single))
    return known[0], shapes.pop()


def _built_type(key: tuple) -> Type:
    (build, *options), g = key[0], GraphBuilder(SizeFacts())

    def operand(described: Any) -> Any:
        if type(described) is tuple:
            return g.input("", TensorType(*described))
        is_number = described is not None and type(described) is not int
        return g.input("", TensorType(np.dtype(described), ())) if is_number else described

    result = build(g, *options, *map(operand, key[1:]))
    return result.dtype, static(result.shape)


def _possible(type_: Type) -> Type:
    dtype, shape = type_
    if len(shape) > MAX_AXES or math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 62:
        cause = f"no tensor can have the shape {list(shape)}"
        raise ShapeError(cause, remedy="use fewer axes or smaller sizes")
    return type_
