"""A small typed builder that writes LLVM IR as text, already in SSA form.

Register blocking is ours, so the result goes straight to LLVM's code generator: nothing unrolls,
vectorises or inlines it. Loops and branches are `with` blocks that carry values explicitly.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, Union

import numpy as np


class Type(NamedTuple):
    kind: str  # NumPy's letters f, i, u and b; p for a pointer; bf for bfloat16.
    bits: int
    lanes: int = 0  # 0 for a scalar.

    @staticmethod
    def of(dtype: np.dtype) -> Type:
        """The type that holds `dtype` in memory."""
        return Type("u" if dtype.kind == "b" else dtype.kind, dtype.itemsize * 8)

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def element(self) -> Type:
        return Type(self.kind, self.bits)

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.kind == "f" else "i") + str(self.bits)

    def __str__(self) -> str:
        floats = {16: "half", 32: "float", 64: "double"}
        special = {"p": "ptr", "bf": "bfloat"}
        name = floats[self.bits] if self.kind == "f" else special.get(self.kind, f"i{self.bits}")
        return f"<{self.lanes} x {name}>" if self.lanes else name


BIT, U8, I32, I64 = Type("b", 1), Type("u", 8), Type("i", 32), Type("i", 64)
I8, I16 = Type("i", 8), Type("i", 16)
F32, F64, PTR = Type("f", 32), Type("f", 64), Type("p", 64)

Operand: TypeAlias = Union["Val", int, float]

# Only `Builder.fma` fuses. Left to LLVM, `x * x - x * y` is not zero where x equals y, and two copies of one
# epilogue may round differently.
_ARITHMETIC = {  # The instruction for floats, for signed integers, and for the rest.
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "//": ("", "udiv", "udiv"),
    "%": ("", "urem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
    "below": ("", "icmp ult", "icmp ult"),
}


def _operator(symbol: str, *, swapped: bool = False) -> Callable[[Val, Operand], Val]:
    def apply(self: Val, other: Operand) -> Val:
        k = self.k
        a, b = k.unify(other, self) if swapped else k.unify(self, other)
        instruction = _ARITHMETIC[symbol]["fi".find(a.type.kind)]
        result = BIT.times(a.type.lanes) if "cmp" in instruction else a.type
        return k.emit(result, f"{instruction} {a}, {b.name}")

    return apply


class Val:
    """An SSA value with Python's operators. A scalar beside a vector is repeated across its lanes.

    `//` and `%` are for integers that are not negative. Adding to a pointer steps in `pointee`s.
    """

    __slots__ = ("k", "name", "pointee", "type")
    __array_ufunc__ = None

    def __init__(self, k: Builder, type: Type, name: str, pointee: Type = F32) -> None:
        self.k, self.type, self.name, self.pointee = k, type, name, pointee

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is only known when the kernel runs; use Builder.when")

    def __add__(self, other: Operand) -> Val:
        if isinstance(other, int) and other == 0:
            return self
        if self.type.kind != "p":
            return _operator("+")(self, other)
        step = self.k.lift(other, I64)
        return self.k.emit(PTR, f"getelementptr {self.pointee}, {self}, {step}", self.pointee)

    def __mul__(self, other: Operand) -> Val:
        return self if isinstance(other, int) and other == 1 else _operator("*")(self, other)

    __radd__, __rmul__ = __add__, __mul__
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __gt__ = _operator("<"), _operator("<", swapped=True)
    __le__, __ge__ = _operator("<="), _operator("<=", swapped=True)
    equals, differs = _operator("=="), _operator("!=")
    below = _operator("below")  # Unsigned, so one test covers both ends of a range.

    def __neg__(self) -> Val:
        return self.k.emit(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def to(self, element: Type) -> Val:
        """Converts each lane's value. A float beyond an integer's range gives some integer."""
        source, target = self.type, element.times(self.type.lanes)
        if source.kind == "p" or target.kind == "p":
            instruction = "ptrtoint" if source.kind == "p" else "inttoptr"
        elif source.kind == "f" and target.kind != "f":
            signed = target.kind == "i" or target.bits < 32
            wide = Type("i" if signed else "u", max(target.bits, 32), source.lanes)
            whole = self.k.emit(wide, f"fpto{wide.kind.replace('i', 's')}i {self} to {wide}")
            return self.k.emit(wide, f"freeze {whole}").to(element)
        elif source.kind != "f" and target.kind == "f":
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        elif source.bits == target.bits:
            return Val(self.k, target, self.name)
        elif source.kind == "f":
            instruction = "fpext" if target.bits > source.bits else "fptrunc"
        else:
            instruction = "trunc" if target.bits < source.bits else "sext" if source.kind == "i" else "zext"
        return self.k.emit(target, f"{instruction} {self} to {target}")

    def bits_as(self, type: Type) -> Val:
        return self.k.emit(type, f"bitcast {self} to {type}")

    def pointing_to(self, pointee: Type) -> Val:
        return Val(self.k, PTR, self.name, pointee)

    def load(self, lanes: int = 0, mask: Val | None = None, *, once: bool = False) -> Val:
        """Lanes that `mask` turns off touch no memory. `once` stops LLVM from keeping the value for later."""
        type_, align = self.pointee.times(lanes), self.pointee.bits // 8
        if mask is None:
            return self.k.emit(type_, f"load {'volatile ' if once else ''}{type_}, {self}, align {align}")
        name = f"llvm.masked.load.{type_.suffix}.p0"
        return self.k.call(name, type_, self, self.k.lift(1, I32), mask, self.k.lift(0, type_))

    def store(self, value: Operand, mask: Val | None = None) -> None:
        value = value if isinstance(value, Val) else self.k.lift(value, self.pointee)
        if mask is None:
            self.k.line(f"store {value}, {self}, align {self.pointee.bits // 8}")
        else:
            self.k.call(
                f"llvm.masked.store.{value.type.suffix}.p0", None, value, self, self.k.lift(1, I32), mask
            )

    def __getitem__(self, index: Operand) -> Val:
        """An element behind a pointer, or a lane of a vector."""
        if self.type.kind == "p":
            return (self + index).load()
        return self.k.emit(self.type.element, f"extractelement {self}, {self.k.lift(index, I64)}")

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).store(value)

    def prefetch(self, *, level: int = 1) -> None:
        """Asks for the line in cache `level`. It never faults."""
        hints = (self.k.lift(hint, I32) for hint in (0, 4 - level, 1))
        self.k.call("llvm.prefetch.p0", None, self, *hints)


class Block:
    """A loop or a branch. Set `carried` in the body; after the block it holds the final values."""

    index: Val
    carried: list[Val]


class Builder:
    """One function. `source()` is a whole module."""

    has_avx512 = False

    def __init__(self, name: str, parameters: Sequence[Type], result: Type | None = None) -> None:
        self.parameters = [Val(self, type_, f"%p{i}") for i, type_ in enumerate(parameters)]
        self._header = f"define {result or 'void'} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        self._result = result
        self._lines = ["entry:"]
        self._declarations: dict[str, str] = {}
        self._numbers = itertools.count()
        self.label = "entry"

    def source(self) -> str:
        end = "unreachable" if self._result else "ret void"
        # Without the width LLVM splits 512-bit vectors in two on Intel CPUs.
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join([self._header, *self._lines, end, "}", *self._declarations.values(), attributes])

    # Values

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, type_: Type, text: str, pointee: Type = F32) -> Val:
        value = self._fresh(type_, pointee)
        self._lines.append(f"{value.name} = {text}")
        return value

    def _fresh(self, type_: Type, pointee: Type = F32) -> Val:
        return Val(self, type_, f"%v{next(self._numbers)}", pointee)

    def lift(self, x: Operand, type_: Type = I64) -> Val:
        """A Python number as a constant of `type_`, or a scalar repeated to its lanes."""
        if isinstance(x, Val):
            return self.splat(x, type_.lanes) if type_.lanes and not x.type.lanes else x
        text = _literal(x, type_)
        return Val(self, type_, f"splat ({type_.element} {text})" if type_.lanes else text)

    def vector(self, numbers: Sequence[float], element: Type) -> Val:
        lanes = ", ".join(f"{element} {_literal(number, element)}" for number in numbers)
        return Val(self, element.times(len(numbers)), f"<{lanes}>")

    def unify(self, a: Operand, b: Operand) -> tuple[Val, Val]:
        types = [x.type for x in (a, b) if isinstance(x, Val)] or [I64]
        type_ = types[0].times(max(t.lanes for t in types))
        return self.lift(a, type_), self.lift(b, type_)

    def splat(self, x: Val, lanes: int) -> Val:
        one = self.emit(x.type.times(1), f"insertelement {x.type.times(1)} poison, {x}, i32 0")
        return self.shuffle(one, one, [0] * lanes)

    def insert(self, vector: Val, lane: int, x: Val) -> Val:
        return self.emit(vector.type, f"insertelement {vector}, {x}, i32 {lane}")

    def shuffle(self, a: Val, b: Val, picks: Sequence[int]) -> Val:
        """Lanes picked from `a` followed by `b`."""
        return self.emit(a.type.times(len(picks)), f"shufflevector {a}, {b}, {self.vector(picks, I32)}")

    def select(self, condition: Val, yes: Operand, no: Operand) -> Val:
        a, b = self.unify(yes, no)
        if condition.type.lanes:
            a, b = (self.lift(x, a.type.times(condition.type.lanes)) for x in (a, b))
        return self.emit(a.type, f"select {condition}, {a}, {b}", a.pointee)

    def min(self, a: Operand, b: Operand) -> Val:
        """For floats, `b` where either is NaN."""
        a, b = self.unify(a, b)
        return self.select(a < b, a, b)

    def max(self, a: Operand, b: Operand) -> Val:
        """For floats, `b` where either is NaN."""
        a, b = self.unify(a, b)
        return self.select(a > b, a, b)

    def first_lanes(self, count: Operand, lanes: int) -> Val:
        """A mask of the first `count` lanes; `count` may be negative or above `lanes`."""
        if not isinstance(count, Val):
            return self.vector([lane < count for lane in range(lanes)], BIT)
        return self.vector(range(lanes), I32) < self.max(self.min(count, lanes), 0).to(I32)

    def fold_lanes(self, x: Val, combine: Callable[[Val, Val], Val]) -> Val:
        """Combines a vector's lanes into a scalar, in a fixed order."""
        while (half := x.type.lanes // 2) >= 1:
            x = combine(self.shuffle(x, x, range(half)), self.shuffle(x, x, range(half, 2 * half)))
        return x[0]

    def call(self, function: str | Val, result: Type | None, *arguments: Val) -> Any:
        """Calls an intrinsic by name, or a function through a pointer."""
        if isinstance(function, str):
            types = ", ".join(str(argument.type) for argument in arguments)
            self._declarations[function] = f"declare {result or 'void'} @{function}({types})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        text = f"call {result or 'void'} {callee}({', '.join(map(str, arguments))})"
        return self.emit(result, text) if result else self.line(text)

    def intrinsic(self, name: str, *arguments: Val) -> Val:
        """One of LLVM's functions whose result has the type of its first argument, such as `sqrt`."""
        return self.call(f"llvm.{name}.{arguments[0].type.suffix}", arguments[0].type, *arguments)

    def fma(self, a: Val, b: Operand, c: Operand) -> Val:
        """`a * b + c`, in one instruction where the CPU has it."""
        return self.intrinsic("fmuladd", a, self.lift(b, a.type), self.lift(c, a.type))

    # Control flow

    def new_label(self) -> str:
        return f"b{next(self._numbers)}"

    def place(self, label: str) -> None:
        self.label = label
        self.line(f"{label}:")

    def jump(self, label: str) -> None:
        self.line(f"br label %{label}")

    def branch(self, condition: Val, yes: str, no: str) -> None:
        self.line(f"br {condition}, label %{yes}, label %{no}")

    def leave(self, result: Operand | None = None) -> None:
        """Returns from the function."""
        self.line("ret void" if result is None else f"ret {self.lift(result, self._result or I64)}")
        self.place(self.new_label())

    def _merge(self, *paths: tuple[str, Sequence[Val]]) -> list[Val]:
        merged = []
        for values in zip(*(values for _, values in paths), strict=True):
            arms = ", ".join(
                f"[{value.name}, %{label}]" for value, (label, _) in zip(values, paths, strict=True)
            )
            merged.append(self.emit(values[0].type, f"phi {values[0].type} {arms}", values[0].pointee))
        return merged

    @contextmanager
    def loop(
        self,
        start: Operand,
        stop: Operand,
        step: Operand = 1,
        carried: Sequence[Val] = (),
        *,
        nonempty: bool = False,
    ) -> Iterator[Block]:
        """`for index in range(start, stop, step)`, with a positive step. `nonempty` spares the first test."""
        first, before, body, after = (
            [self.lift(start), *carried],
            self.label,
            self.new_label(),
            self.new_label(),
        )
        if isinstance(start, int) and isinstance(stop, int):
            nonempty = start < stop
        if nonempty:
            self.jump(body)
        else:
            self.branch(first[0] < stop, body, after)
        self.place(body)
        slot = len(self._lines)
        self.line("")
        phis = [self._fresh(value.type, value.pointee) for value in first]
        block = Block()
        block.index, *block.carried = phis
        yield block
        following = [block.index + step, *block.carried]
        self.branch(following[0] < stop, body, after)
        self._lines[slot] = "\n".join(
            f"{phi.name} = phi {phi.type} [{initial.name}, %{before}], [{later.name}, %{self.label}]"
            for phi, initial, later in zip(phis, first, following, strict=True)
        )
        last = self.label
        self.place(after)
        if not nonempty:
            block.carried = self._merge((before, carried), (last, block.carried))

    def repeat(self, first: Val, goes_on: Callable[[Val], Val], advance: Callable[[Val], Val]) -> Val:
        """`while goes_on(x): x = advance(x)`, from `first`. Returns the last x."""
        body, done = self.new_label(), self.new_label()
        with self.loop(0, 1 << 62, 1, [first]) as each:
            (x,) = each.carried
            self.branch(goes_on(x), body, done)
            self.place(body)
            each.carried = [advance(x)]
        self.line("unreachable")
        self.place(done)
        return x

    @contextmanager
    def when(self, condition: Val, carried: Sequence[Val] = ()) -> Iterator[Block]:
        """Runs the body if `condition` holds; otherwise `carried` passes through."""
        before, body, after = self.label, self.new_label(), self.new_label()
        self.branch(condition, body, after)
        self.place(body)
        block = Block()
        block.carried = list(carried)
        yield block
        self.jump(after)
        last = self.label
        self.place(after)
        block.carried = self._merge((before, carried), (last, block.carried))

    def either(self, condition: Val, yes: Callable[[], Any], no: Callable[[], Any]) -> list[Val]:
        """If and else. Both callbacks return None, or lists of values, which are merged."""
        labels, after = (self.new_label(), self.new_label()), self.new_label()
        self.branch(condition, *labels)
        paths = []
        for label, body in zip(labels, (yes, no), strict=True):
            self.place(label)
            values = body() or []
            self.jump(after)
            paths.append((self.label, values))
        self.place(after)
        return self._merge(*paths)

    def sweep(
        self, start: Operand, stop: Operand, lanes: int, body: Callable[..., Any], carried: Sequence[Val] = ()
    ) -> list[Val]:
        """Covers a range in vectors: `body(index, mask, *carried)` returns the new carried values.

        The body is emitted twice, as masks are slow without AVX-512: `mask` is None for whole vectors.
        """
        left = (self.lift(stop) - start) & (lanes - 1)
        whole = stop - left
        with self.loop(start, whole, lanes, carried) as loop:
            loop.carried = body(loop.index, None, *loop.carried) or []
        with self.when(left.differs(0), loop.carried) as tail:
            tail.carried = body(whole, self.first_lanes(left, lanes), *tail.carried) or []
        return tail.carried


def _literal(number: float, type_: Type) -> str:
    if type_.kind == "p":
        return "null"
    if type_.kind != "f":
        half = 1 << (type_.bits - 1)
        return str((int(number) + half) % (2 * half) - half)
    # LLVM writes every float as the bits of a double, which must be exact in the narrower type.
    exact = float(np.float32(number)) if type_.bits == 32 else float(number)
    return "0x" + struct.pack(">d", exact).hex()
