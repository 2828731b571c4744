"""Writes one compute shader, and collects the sizes and buffers that its dispatch needs.

Sizes, strides and offsets never enter the source: each is a word of the uniform block. So the source
is the key of a pipeline, and serves every size. Index arithmetic is in u32, where a negative stride
works by wrapping round.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tallow.ir.formula import Formula
from tallow.ir.memory import Buffer
from tallow.ir.sizes import Dim
from tallow.targets.wgpu.wgsl import formulas, library
from tallow.targets.wgpu.wgsl.types import from_words, quad_type, scalar_type, words_of

THREADS = 256  # In a workgroup, unless a shader has a reason for another number. Every adapter allows it.


class Bits(NamedTuple):
    """A word of the uniform block that is taken modulo 2^32. Any other must be less than 2^31."""

    word: Dim


class Source(NamedTuple):
    """What a pipeline is built from. Binding 0 is the uniform block, and the buffers follow.

    The block starts with two words: the first workgroup of the dispatch, and the one after its last.
    """

    name: str
    text: str
    writes: tuple[bool, ...]  # For each buffer.


class Slot:
    """A buffer's binding. WebGPU forbids binding a buffer twice if it is written, so its views share one."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        self.name, self.dtype = name, dtype
        self.written = False
        self.element = ""  # A type other than the dtype's.
        self.in_quads = True  # Whether every view of it moves whole aligned vec4s.


class Shader:
    """The body of `main` sees `group`, its workgroup's number, and `thread`, its place in it.

    `group` and all sizes are uniform. A barrier may only stand under conditions made of those.
    """

    def __init__(self, name: str, threads: int = THREADS) -> None:
        self.name, self.threads = name, threads
        self.groups: Dim = 0
        self.turns: Dim = 0  # The most loop iterations that one thread makes.
        self.words: list[Dim | Bits] = []
        self.slots: dict[Buffer, Slot] = {}
        self._declarations: list[str] = []
        self._accessors: list[tuple[Slot, str, str]] = []
        self._lines: list[str] = []
        self._serial = 0

    def fresh(self, stem: str) -> str:
        self._serial += 1
        return f"{stem}_{self._serial}"

    def size(self, size: Dim | Bits) -> str:
        self.words.append(size)
        return f"sizes.s{len(self.words) - 1}"

    def stride(self, stride: Dim) -> str:
        return self.size(Bits(stride))

    def number(self, value: object, dtype: np.dtype) -> str:
        """A scalar that a model chose, and that therefore stays out of the source."""
        return from_words([self.size(Bits(word)) for word in words_of(value, dtype)], dtype)

    def slot(self, buffer: Buffer, dtype: np.dtype) -> Slot:
        return self.slots.setdefault(buffer, Slot(f"buffer{len(self.slots)}", dtype))

    def declare(self, text: str) -> None:
        self._declarations.append(text)

    def declare_for(self, slot: Slot, in_quads: str, in_elements: str) -> None:
        """Declares one of two texts, once it is known how the slot is bound."""
        self._accessors.append((slot, in_quads, in_elements))

    def shared(self, stem: str, element: str, count: int) -> str:
        self.declare(f"var<workgroup> {(name := self.fresh(stem))}: array<{element}, {count}>;")
        return name

    def formula(self, formula: Formula) -> str:
        self.declare(f"fn {(name := self.fresh('formula'))}{formulas.function_source(formula)}")
        return name

    def line(self, text: str) -> None:
        self._lines.append(text)

    def let(self, stem: str, value: str) -> str:
        self.line(f"let {(name := self.fresh(stem))} = {value};")
        return name

    def var(self, stem: str, value: str) -> str:
        self.line(f"var {(name := self.fresh(stem))} = {value};")
        return name

    def barrier(self) -> None:
        self.line("workgroupBarrier();")

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        yield
        self.line("}")

    @contextlib.contextmanager
    def loop(self, stem: str, end: str, start: str = "0u", step: str = "1u") -> Iterator[str]:
        name = self.fresh(stem)
        with self.block(f"for (var {name} = {start}; {name} < {end}; {name} += {step})"):
            yield name

    @contextlib.contextmanager
    def function(self, name: str, signature: str) -> Iterator[None]:
        """Lines go to a function of their own meanwhile."""
        outer, self._lines = self._lines, []
        with self.block(f"fn {name}{signature}"):
            yield
        self.declare("\n".join(self._lines))
        self._lines = outer

    def unravel(self, flat: str, shape: Sequence[Dim]) -> list[str]:
        """The coordinates of a position in C order. The first is not wrapped."""
        coordinates = []
        for size in map(self.size, reversed(shape[1:])):
            outer = self.let("outer", f"{flat} / {size}")
            coordinates.append(self.let("at", f"{flat} - {outer} * {size}"))
            flat = outer
        return [flat, *reversed(coordinates)][: len(shape)]

    def dot(self, coordinates: Sequence[str], strides: Sequence[Dim]) -> str:
        terms = [f"{at} * {self.stride(stride)}" for at, stride in zip(coordinates, strides, strict=True)]
        return " + ".join(terms) or "0u"

    def each_item(self, count: Dim) -> str:
        """Gives each thread one of `count` items. Idle threads return, so no barrier may follow."""
        self.groups = (count + self.threads - 1) // self.threads
        item = self.let("item", f"group * {self.threads}u + thread")
        self.line(f"if {item} >= {self.size(count)} {{ return; }}")
        return item

    def finish(self) -> Source:
        fields = "".join(f", s{index}: u32" for index in range(len(self.words)))
        parts = [
            f"struct Sizes {{ first: u32, end: u32{fields} }}",
            "@group(0) @binding(0) var<uniform> sizes: Sizes;",
        ]
        for binding, slot in enumerate(self.slots.values(), 1):
            element = slot.element or (quad_type if slot.in_quads else scalar_type)(slot.dtype)
            access = "read_write" if slot.written else "read"
            parts.append(
                f"@group(0) @binding({binding}) var<storage, {access}> {slot.name}: array<{element}>;"
            )
        parts += [quads if slot.in_quads else elements for slot, quads, elements in self._accessors]
        text = "\n".join([*parts, *self._declarations, _MAIN.format(self.threads), *self._lines, "}\n"])
        writes = tuple(slot.written for slot in self.slots.values())
        return Source(self.name, library.functions_for(text) + text, writes)


# Workgroups are numbered over two dimensions, since one holds only 65,535.
_MAIN = """@compute @workgroup_size({})
fn main(
  @builtin(workgroup_id) place: vec3<u32>,
  @builtin(num_workgroups) grid: vec3<u32>,
  @builtin(local_invocation_index) thread: u32,
) {{
let group = sizes.first + place.y * grid.x + place.x;
if group >= sizes.end {{ return; }}"""
