"""A kernel as plain data, which a back end renders in its own language.

| op | operands | detail | meaning |
|---|---|---|---|
| add sub mul neg | | | Integers wrap round |
| div rem | a, b | | Integers: b is not 0 or -1. Floats: to 2.5 ulp, for 2^-126 <= abs(b) <= 2^126 |
| lt le eq min max | a, b | | Unspecified for NaN |
| and or xor not shl shr | | | Shift counts are u32 and below 32 |
| abs floor ceil round sqrt exp fma | | | The hardware's own, for finite operands in their domains |
| select | condition, yes, no | | |
| convert, bitcast | x | | A float must be in the integer's range. int64 converts from any float. |
| pair, high | low, high; x | | An int64 from two u32, and its high word |
| vec4, lane | four values; x | the lane | |
| half | bits | | The float16 in a word's low bits. A subnormal one may give zero. |
| subgroup, subgroups, subgroup lane | | | This thread's subgroup, their number, and its place there |
| subgroup sum | x | | Over this thread's subgroup. Every thread must reach it. |
| thread, group, word | | the word's index | |
| variable, get, set | initial; variable; variable, value | | |
| load, store | address; address, value | the slot | A vec4's address is a multiple of 4 |
| read, write | index; index, value | the shared array | |
| claim | | the slot | Whether this thread is the first to set the slot's word 0 |
| call | arguments | the function | |
| if, loop, break unless, end, barrier, exit | | | |
"""

from __future__ import annotations

from typing import NamedTuple

from tallow.targets.gpu.codegen.types import Type


class Ref(NamedTuple):
    """The result of an instruction by its number or, if `is_literal`, the bits of each lane."""

    type: Type
    number: int
    is_literal: bool = False


class Instruction(NamedTuple):
    op: str
    result: Ref | None
    operands: tuple[Ref, ...] = ()
    detail: int = 0


class Subroutine(NamedTuple):
    """It sees its parameters, the words and the slots. A back end may have its own form of one, by name."""

    name: str
    parameters: tuple[Ref, ...]
    body: tuple[Instruction, ...]
    result: Ref | None


class BufferSlot(NamedTuple):
    """A buffer. WebGPU forbids binding one twice if it is written, so its views share a slot."""

    type: Type  # A vec4's, if nothing but vec4s is moved.
    written: bool = False
    claimed: bool = False
    halves: bool = False  # Its floats are stored in 16 bits.


class KernelCode(NamedTuple):
    """Equal programs are one kernel. Sizes never enter it: each is a word that comes with the launch.

    Words 0 and 1 are the first workgroup of the launch and the one after its last.
    """

    name: str
    threads: int
    words: int
    slots: tuple[BufferSlot, ...]
    shared: tuple[tuple[Type, int], ...]  # Each array's element and length.
    functions: tuple[Subroutine, ...]  # Each only calls those before it.
    body: tuple[Instruction, ...]
