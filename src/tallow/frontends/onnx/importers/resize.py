"""Resize, and the Upsample that came before it."""

from __future__ import annotations

import math
from typing import Any, Literal, cast, get_args

from tallow.frontends.common.importers import Flag, Floats, Ints
from tallow.frontends.common.lowering import ImportContext
from tallow.frontends.onnx.registry import importer
from tallow.ir.graph import Value
from tallow.ir.guards import at_least, equal
from tallow.ir.sizes import call
from tallow.ops.compose import resize as resizing
from tallow.ops.compose.resize import Coordinates, Method, Mode, Rounding, Target, scaled_size


def _common_scale(policy: str, *sizes: int) -> float:
    """`sizes` are the new ones followed by the old."""
    ratios = [new / max(old, 1) for new, old in zip(sizes, sizes[len(sizes) // 2 :], strict=False)]
    return min(ratios) if policy == "not_larger" else max(ratios)


def _rounded_size(size: int, scale: float) -> int:
    return math.floor(size * scale + 0.5)


def _is_sound(scale: float) -> int:
    return int(0 < scale < math.inf)


def _side_of_one(scale: float) -> int:
    return (scale > 1) - (scale < 1)


def _by_scales(g: ImportContext, x: Value, axes: list[int], scales: list[Any]) -> dict[int, Target]:
    if len(scales) != len(axes):
        raise g.facts.error(f"can't resize {len(axes)} axes by the scales {scales}")
    targets = {}
    for axis, scale in zip(axes, scales, strict=True):
        g.facts.require(equal(call(_is_sound, scale), 1), "can't resize by the scales {}", tuple(scales))
        # A scale that is fed is a variable, but one that is 1 will most likely stay so.
        side = call(_side_of_one, scale, natural=False)
        if not g.facts.guessed and g.facts.hint(side) == 0 and g.facts.decide(equal(side, 0)):
            scale = 1.0
        targets[axis] = Target(scaled_size(x.shape[axis], scale), scale)
    return targets


def _old_resize(g: ImportContext, x: Value, scales: list[Any], mode: Mode) -> Value:
    for axis, target in reversed(_by_scales(g, x, list(range(x.rank)), scales).items()):
        if not g.facts.decide(at_least(call(_side_of_one, target.scale, natural=False), 0)):
            x = resizing.resize(g, x, {axis: target}, Method(mode, "asymmetric", "ceil"))
            scales[axis] = 1.0
    return resizing.resize(
        g, x, _by_scales(g, x, list(range(x.rank)), scales), Method(mode, "asymmetric", "floor")
    )


@importer("Upsample")
def upsample(
    g: ImportContext,
    x: Value,
    factors: Value | None = None,
    *,
    mode: Literal["nearest", "linear", "bilinear"] = "nearest",
    scales: Floats = (),
    height_scale: float = 1.0,
    width_scale: float = 1.0,
) -> Value:
    given = g.numbers(factors) if factors else list(scales or (1.0, 1.0, height_scale, width_scale))
    return _old_resize(g, x, given, "nearest" if mode == "nearest" else "linear")


@importer("Resize")
def resize(
    g: ImportContext,
    x: Value,
    region: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: Flag = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if g.opset < 11 and region:  # The second input was the scales.
        return _old_resize(g, x, g.numbers(region), mode)
    if mode == "nearest" and nearest_mode not in get_args(Rounding):
        raise g.invalid(f"the value nearest_mode={nearest_mode!r:.60} is not supported")
    chosen = g.axes(axes or range(x.rank), x.rank)
    factors, lengths = g.numbers(scales) if scales else [], g.dims(sizes) if sizes else []
    if bool(factors) == bool(lengths):
        raise g.invalid("it needs either scales or sizes")
    if factors:
        targets = _by_scales(g, x, chosen, factors)
    elif keep_aspect_ratio_policy == "stretch":
        targets = dict(zip(chosen, map(Target, lengths), strict=True))
    else:
        old = [x.shape[axis] for axis, _ in zip(chosen, lengths, strict=True)]
        scale = call(_common_scale, keep_aspect_ratio_policy, *lengths, *old)
        targets = {
            axis: Target(call(_rounded_size, x.shape[axis], scale, natural=False), scale) for axis in chosen
        }
    if coordinate_transformation_mode == "tf_crop_and_resize" and region and (bounds := g.numbers(region)):
        for axis, start, end in zip(chosen, bounds[: len(chosen)], bounds[len(chosen) :], strict=True):
            targets[axis] = targets[axis]._replace(start=start, end=end)
    method = Method(
        mode,
        coordinate_transformation_mode,
        cast(Rounding, nearest_mode),
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
    )
    return resizing.resize(g, x, targets, method)
