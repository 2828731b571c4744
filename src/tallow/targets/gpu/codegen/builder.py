"""Records one kernel, and collects the sizes and buffers that its launch needs.

Index arithmetic is in u32, where a negative stride works by wrapping round.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, Union

import numpy as np

from tallow.ir.memory import Buffer
from tallow.ir.sizes import Dim
from tallow.targets.gpu.codegen.program import BufferSlot, Instruction, KernelCode, Ref, Subroutine
from tallow.targets.gpu.codegen.types import BIT, F32, I64, U32, Type, type_of, words_of

THREADS = 256  # In a workgroup, unless a kernel has a reason for another number. Every GPU allows it.

Operand: TypeAlias = Union["Val", int, float]
_COMPARISONS = ("lt", "le", "eq")
_NEUTRAL = {"add": 0, "sub": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1}  # As an integer's second operand.


class Bits(NamedTuple):
    """A word that is taken modulo 2^32. Any other must be less than 2^31."""

    word: Dim


def _operator(op: str, *, swapped: bool = False) -> Callable[[Val, Operand], Val]:
    return (lambda a, b: a.k.apply(op, b, a)) if swapped else (lambda a, b: a.k.apply(op, a, b))


class Val:
    """A Python number takes the type of the value beside it, and a float beside a vec4 fills it."""

    __slots__ = ("k", "ref", "type")
    __array_ufunc__ = None

    def __init__(self, k: Builder, ref: Ref) -> None:
        self.k, self.ref, self.type = k, ref, ref.type

    def __bool__(self) -> bool:
        raise TypeError("a generated value is only known when the kernel runs; use Builder.when")

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __mod__ = _operator("div"), _operator("rem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    equals = _operator("eq")

    def differs(self, other: Operand) -> Val:
        return ~self.equals(other)

    def __lshift__(self, count: Operand) -> Val:
        return self.k.emit("shl", self.type, self, self.k.lift(count))

    def __rshift__(self, count: Operand) -> Val:
        return self.k.emit("shr", self.type, self, self.k.lift(count))

    def __neg__(self) -> Val:
        return self.k.apply("neg", self)

    def __invert__(self) -> Val:
        return self.k.apply("not", self)

    def __abs__(self) -> Val:
        return self.k.apply("abs", self)

    def __getitem__(self, lane: int) -> Val:
        if not 0 <= lane < self.type.lanes:
            raise IndexError(lane)
        return self.k.emit("lane", self.type.element, self, detail=lane)

    def to(self, type_: Type) -> Val:
        return self if type_ == self.type else self.k.emit("convert", type_, self)

    def bits_as(self, type_: Type) -> Val:
        return self if type_ == self.type else self.k.emit("bitcast", type_, self)


class Variable:
    def __init__(self, initial: Val) -> None:
        self._k, self._name = initial.k, initial.k.emit("variable", initial.type, initial)

    @property
    def value(self) -> Val:
        return self._k.emit("get", self._name.type, self._name)

    @value.setter
    def value(self, value: Operand) -> None:
        self._k.do("set", self._name, self._k.lift(value, self._name.type))


class SharedMemory:
    """An array in workgroup memory. It starts with any content."""

    def __init__(self, k: Builder, number: int, type_: Type) -> None:
        self._k, self._number, self._type = k, number, type_

    def __getitem__(self, index: Operand) -> Val:
        return self._k.emit("read", self._type, self._k.lift(index), detail=self._number)

    def __setitem__(self, index: Operand, value: Val) -> None:
        self._k.do("write", self._k.lift(index), self._k.lift(value, self._type), detail=self._number)


class GlobalMemory:
    """A buffer in device memory. Addresses count elements from its start."""

    def __init__(self, k: Builder, number: int, dtype: np.dtype) -> None:
        self._k, self._number, self.dtype, self.type = k, number, dtype, type_of(dtype)
        self.slot = BufferSlot(self.type.vec4)

    def _moves(self, type_: Type, *, written: bool = False) -> None:
        narrowest = type_ if type_.lanes == 1 else self.slot.type
        self.slot = BufferSlot(narrowest, self.slot.written or written, self.slot.claimed)

    def load(self, address: Operand, lanes: int = 1) -> Val:
        self._moves(type_ := Type(self.type.name, lanes))
        return self._k.emit("load", type_, self._k.lift(address), detail=self._number)

    def store(self, address: Operand, value: Val) -> None:
        if value.type.element != self.type:
            raise TypeError(f"can't store {value.type} in a buffer of {self.dtype}")
        self._moves(value.type, written=True)
        self._k.do("store", self._k.lift(address), value, detail=self._number)

    def claim(self) -> Val:
        """True for one thread of all that ask, if word 0 started as zero. The buffer may not be loaded."""
        self.slot = BufferSlot(self.type, written=True, claimed=True)
        return self._k.emit("claim", BIT, detail=self._number)


class Kernel(NamedTuple):
    """A program with its arguments."""

    program: KernelCode
    words: list[Dim | Bits]  # From word 2 on.
    buffers: dict[Buffer, np.dtype]
    groups: Dim
    iterations: Dim  # The most that one thread's loops make.


class Builder:
    """`group` is the workgroup's number, and `thread` the place in it.

    `group` and all sizes are uniform. A barrier may only stand under conditions made of those.
    """

    def __init__(self, name: str, threads: int = THREADS) -> None:
        self.name, self.threads = name, threads
        self.groups: Dim = 0
        self.iterations: Dim = 0
        self._words: list[Dim | Bits] = []
        self._memories: dict[Buffer, GlobalMemory] = {}
        self._shared: list[tuple[Type, int]] = []
        self._functions: list[Subroutine] = []
        self._traced: dict[Hashable, int] = {}
        self._body: list[Instruction] = []
        self._count = 0
        self.thread, self.group = self.emit("thread", U32), self.emit("group", U32)

    def finish(self) -> Kernel:
        slots = tuple(memory.slot for memory in self._memories.values())
        parts = tuple(self._shared), tuple(self._functions), tuple(self._body)
        program = KernelCode(self.name, self.threads, 2 + len(self._words), slots, *parts)
        buffers = {buffer: memory.dtype for buffer, memory in self._memories.items()}
        return Kernel(program, self._words, buffers, self.groups, self.iterations)

    # Values

    def _fresh(self, type_: Type) -> Val:
        self._count += 1
        return Val(self, Ref(type_, self._count))

    def emit(self, op: str, type_: Type, *operands: Val, detail: int = 0) -> Val:
        result = self._fresh(type_)
        self._body.append(Instruction(op, result.ref, tuple([x.ref for x in operands]), detail))
        return result

    def do(self, op: str, *operands: Val, detail: int = 0) -> None:
        self._body.append(Instruction(op, None, tuple([x.ref for x in operands]), detail))

    def lift(self, x: Operand, type_: Type = U32) -> Val:
        if not isinstance(x, Val):
            is_float = type_.name == "f32"
            bits = struct.unpack("I", struct.pack("f", x))[0] if is_float else int(x)
            return Val(self, Ref(type_, bits % (1 << 8 * type_.element.bytes), True))
        if x.type == type_:
            return x
        if x.type.vec4 != type_:
            raise TypeError(f"{self.name} has {x.type} where it needs {type_}")
        return self.vec4([x] * 4)

    def _unify(self, operands: Sequence[Operand]) -> list[Val]:
        type_ = max([x.type for x in operands if isinstance(x, Val)], default=U32)
        return [self.lift(x, type_) for x in operands]

    def apply(self, op: str, *operands: Operand) -> Val:
        """An op whose operands have one type."""
        first, last = operands[0], operands[-1]
        if type(last) is int and last == _NEUTRAL.get(op) and isinstance(first, Val) and first.type == U32:
            return first
        values = self._unify(operands)
        return self.emit(op, BIT if op in _COMPARISONS else values[0].type, *values)

    def select(self, condition: Val, yes: Operand, no: Operand) -> Val:
        a, b = self._unify((yes, no))
        return self.emit("select", a.type, self.lift(condition, BIT), a, b)

    def min(self, a: Operand, b: Operand) -> Val:
        return self.apply("min", a, b)

    def max(self, a: Operand, b: Operand) -> Val:
        return self.apply("max", a, b)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Val:
        return self.apply("fma", a, b, c)

    def vec4(self, lanes: Sequence[Val]) -> Val:
        return self.emit("vec4", lanes[0].type.vec4, *lanes)

    def by_lane(self, function: Callable[..., Val], *vec4s: Val) -> Val:
        return self.vec4([function(*(vec4[lane] for vec4 in vec4s)) for lane in range(4)])

    def pair(self, low: Val, high: Val) -> Val:
        return self.emit("pair", I64, low, high)

    def halves(self, x: Val) -> tuple[Val, Val]:
        """The low and the high word of an int64."""
        return x.to(U32), self.emit("high", U32, x)

    def variable(self, initial: Operand, type_: Type = F32) -> Variable:
        return Variable(initial if isinstance(initial, Val) else self.lift(initial, type_))

    # Arguments and memory

    def size(self, size: Dim | Bits) -> Val:
        self._words.append(size)
        return self.emit("word", U32, detail=len(self._words) + 1)

    def stride(self, stride: Dim) -> Val:
        return self.size(Bits(stride))

    def number(self, value: object, dtype: np.dtype) -> Val:
        """A scalar that a model chose, and that therefore stays out of the program."""
        words = [self.size(Bits(word)) for word in words_of(value, dtype)]
        return self.pair(*words) if len(words) == 2 else words[0].bits_as(type_of(dtype))

    def memory(self, buffer: Buffer, dtype: np.dtype) -> GlobalMemory:
        return self._memories.setdefault(buffer, GlobalMemory(self, len(self._memories), dtype))

    def shared(self, type_: Type, count: int) -> SharedMemory:
        self._shared.append((type_, count))
        return SharedMemory(self, len(self._shared) - 1, type_)

    # Control flow

    def barrier(self) -> None:
        self.do("barrier")

    def exit(self) -> None:
        """Ends this thread, so no barrier may follow. It can't stand in a function."""
        self.do("exit")

    @contextlib.contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        self.do("if", self.lift(condition, BIT))
        yield
        self.do("end")

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Val]) -> Iterator[None]:
        self.do("loop")
        self.do("break unless", condition())
        yield
        self.do("end")

    @contextlib.contextmanager
    def loop(self, end: Operand, start: Operand = 0, step: Operand = 1) -> Iterator[Val]:
        index = self.variable(start, U32)
        with self.while_(lambda: index.value < end):
            yield index.value
            index.value += step

    def call(self, function: Callable[..., Any], *arguments: Val, name: str = "") -> Any:
        """`function(*arguments)`, recorded once. It may use no value from outside but its arguments."""
        key = function, *(x.type for x in arguments)
        if key not in self._traced:
            outer, self._body = self._body, []
            parameters = [self._fresh(x.type) for x in arguments]
            result = function(*parameters)
            returned = None if result is None else result.ref
            name = name or function.__name__.lstrip("_")
            self._functions.append(
                Subroutine(name, tuple(x.ref for x in parameters), tuple(self._body), returned)
            )
            self._body, self._traced[key] = outer, len(self._functions) - 1
        number = self._traced[key]
        if returned := self._functions[number].result:
            return self.emit("call", returned.type, *arguments, detail=number)
        return self.do("call", *arguments, detail=number)

    # Positions

    def unravel(self, flat: Val, shape: Sequence[Dim]) -> list[Val]:
        """The coordinates of a position in C order. The first is not wrapped."""
        coordinates = []
        for size in map(self.size, reversed(shape[1:])):
            outer = flat // size
            coordinates.append(flat - outer * size)
            flat = outer
        return [flat, *reversed(coordinates)][: len(shape)]

    def each_item(self, count: Dim) -> Val:
        """Gives each thread one of `count` items. Idle threads exit."""
        self.groups = (count + self.threads - 1) // self.threads
        item = self.group * self.threads + self.thread
        with self.when(item >= self.size(count)):
            self.exit()
        return item


def device_function(function: Callable[..., Val]) -> Callable[..., Val]:
    """A kernel holds it once, however often it is called. Numbers take the type of the first value."""

    @functools.wraps(function)
    def call(*operands: Operand) -> Val:
        like = next(x for x in operands if isinstance(x, Val))
        return like.k.call(
            function, *(x if isinstance(x, Val) else like.k.lift(x, like.type) for x in operands)
        )

    return call
