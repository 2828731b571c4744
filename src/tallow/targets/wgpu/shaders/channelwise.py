"""Windows that keep channels apart. A thread takes four channels of one output cell."""

from __future__ import annotations

from tallow.ir.memory import View
from tallow.ir.sizes import Dim, Shape
from tallow.targets.wgpu.shaders.patches import Patches, Window
from tallow.targets.wgpu.wgsl.builder import Shader
from tallow.targets.wgpu.wgsl.tensors import Output, Quads, by_lane, each_quad


def depthwise(x: View, window: Window, weights: View, output: Output) -> Shader:
    """`x` is [batch, *space, channels] and `weights` are [taps, channels]."""
    k = Shader("depthwise")
    k.turns = window.taps
    row, channel = each_quad(k, output.rows, output.columns)
    patches, factors = Patches(k, x, window), Quads(k, weights)
    corner, total = patches.corner(row), k.var("sum", "vec4<f32>()")
    with k.loop("tap", f"{window.taps}u") as tap:
        seen = patches.load(corner, patches.place(corner, patches.reach(tap)), channel)
        k.line(f"{total} = fma({seen}, {factors.load(factors.address([tap]), channel)}, {total});")
    k.line(f"{output.writer(k)}({row}, {channel}, {total});")
    return k


def pool(kind: str, x: View, window: Window, counted: tuple[tuple[Dim, Dim], ...], output: Output) -> Shader:
    k = Shader(f"{kind}_pool")
    k.turns = window.taps
    row, channel = each_quad(k, output.rows, output.columns)
    patches = Patches(k, x, window)
    corner, count = patches.corner(row), k.var("count", "0u")
    total = k.var("total", "vec4(minus_infinity())" if kind == "max" else "vec4<f32>()")
    with k.loop("tap", f"{window.taps}u") as tap:
        place = patches.place(corner, patches.reach(tap))
        seen = patches.load(corner, place, channel)
        if kind == "max":
            larger = by_lane("f_max", "vec4", [total, seen])
            k.line(f"if {patches.is_inside(place)} {{ {total} = {larger}; }}")
        else:
            k.line(f"{total} += {seen};")
        if kind == "mean":
            k.line(f"{count} += u32({_is_counted(k, place, x.shape[1:-1], counted)});")
    if kind == "mean":
        k.line(f"{total} /= f32(max({count}, 1u));")
    k.line(f"{output.writer(k)}({row}, {channel}, {total});")
    return k


def _is_counted(k: Shader, place: list[str], space: Shape, counted: tuple[tuple[Dim, Dim], ...]) -> str:
    return " & ".join(
        f"({at} + {k.size(low)} < {k.size(low + size + high)})"
        for at, size, (low, high) in zip(place, space, counted or [(0, 0)] * len(space), strict=True)
    )
