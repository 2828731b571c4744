"""Windows that keep channels apart. A thread takes four channels of one output cell."""

from __future__ import annotations

import math
from collections.abc import Callable

from tallow.ir.memory import View
from tallow.ir.sizes import Dim
from tallow.targets.gpu.codegen import elementary
from tallow.targets.gpu.codegen.builder import Builder, Kernel, Val
from tallow.targets.gpu.codegen.tensors import Output, Vec4s, Writer, each_vec4
from tallow.targets.gpu.codegen.types import BIT, F32, U32, VEC4
from tallow.targets.gpu.kernels.patches import Patches, PatchGeometry

_TAPS_IN_A_RUN = 256  # A longer sum is made of such runs, which keeps it exact.


def _sum_of_taps(k: Builder, taps: int, add: Callable[[Val, Val], Val]) -> Val:
    """`add(total, tap)` gives the total with one more tap."""
    total = k.variable(0, VEC4)
    k.iterations = taps + taps // _TAPS_IN_A_RUN
    if taps <= _TAPS_IN_A_RUN:
        with k.loop(taps) as tap:
            total.value = add(total.value, tap)
        return total.value
    with k.loop(taps, step=_TAPS_IN_A_RUN) as first:
        run = k.variable(0, VEC4)
        with k.loop(k.min(first + _TAPS_IN_A_RUN, taps), first) as tap:
            run.value = add(run.value, tap)
        total.value += run.value
    return total.value


def depthwise(x: View, window: PatchGeometry, weights: View, output: Output) -> Kernel:
    """`x` is [batch, *space, channels] and `weights` are [taps, channels]."""
    k = Builder("depthwise")
    row, channel = each_vec4(k, output.rows, output.columns)
    patches, factors = Patches(k, x, window), Vec4s(k, weights)
    corner = patches.corner(row)

    def add(total: Val, tap: Val) -> Val:
        seen = patches.load(corner.moved(patches.reach(tap)), channel, k.lift(1, BIT))
        return k.fma(seen, factors.load(factors.address([tap]), channel), total)

    Writer(k, output).write(row, channel, _sum_of_taps(k, window.taps, add))
    return k.finish()


def pool(
    kind: str, x: View, window: PatchGeometry, counted: tuple[tuple[Dim, Dim], ...], output: Output
) -> Kernel:
    k = Builder(f"{kind}_pool")
    row, channel = each_vec4(k, output.rows, output.columns)
    patches, always = Patches(k, x, window), k.lift(1, BIT)
    corner, count, space = patches.corner(row), k.variable(0, U32), x.shape[1:-1]

    def add(total: Val, tap: Val) -> Val:
        point, counts = corner.moved(patches.reach(tap)), always
        if kind == "mean":
            for at, size, (low, high) in zip(
                point.coordinates, space, counted or [(0, 0)] * len(space), strict=True
            ):
                counts &= at + k.size(low) < k.size(low + size + high)
            count.value += counts.to(U32)
        return total + patches.load(point, channel, always)

    if kind == "max":
        k.iterations, peak = window.taps, k.variable(-math.inf, VEC4)
        with k.loop(window.taps) as tap:
            point = corner.moved(patches.reach(tap))
            larger = k.by_lane(elementary.maximum, peak.value, patches.load(point, channel, always))
            peak.value = k.select(patches.is_inside(point, always), larger, peak.value)
        result = peak.value
    else:
        result = _sum_of_taps(k, window.taps, add)
    Writer(k, output).write(
        row, channel, result / k.max(count.value, 1).to(F32) if kind == "mean" else result
    )
    return k.finish()
