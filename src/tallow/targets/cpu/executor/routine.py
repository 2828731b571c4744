"""What the executor's own generated functions are written with: atomics, clocks and ways to wait."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from tallow.targets.cpu.codegen.builder import BIT, I32, I64, PTR, Builder, Operand, Val
from tallow.targets.cpu.executor import compiler, jit
from tallow.targets.cpu.executor.records import Shared, Sleeper
from tallow.targets.cpu.isa import ISAS, Isa
from tallow.targets.cpu.kernel import Kernel

_X86_FLUSHING = 0x9FC0  # The default MXCSR, with flush-to-zero and denormals-are-zero.
_ARM_FLUSHING = 1 << 24
_PAUSES_PER_CLOCK_READ = 16


def record(address: Val) -> Val:
    return address.to(PTR).pointing_to(I64)


class Native(Builder):
    """A function from words to a word. Set `shared` before using anything that calls the system."""

    shared: Val

    def __init__(self, symbol: str, arity: int) -> None:
        super().__init__(symbol, [I64] * arity, I64)
        self._temporary = self.emit(PTR, "alloca [2 x i64], align 8", I64)

    @contextmanager
    def forever(self, carried: Sequence[Val] = ()) -> Iterator[Any]:
        with self.loop(0, 1 << 62, 1, carried) as loop:
            yield loop

    def exit_if(self, condition: Val, label: str) -> None:
        stay = self.new_label()
        self.branch(condition, label, stay)
        self.place(stay)

    def leave_if(self, condition: Val, result: Operand) -> None:
        with self.when(condition):
            self.leave(result)

    def end_at(self, label: str) -> None:
        self.jump(label)
        self.place(label)

    # Atomics, all but `publish` sequentially consistent

    def publish(self, word: Val, value: Val) -> None:
        """Whoever reads `value` sees the writes before it. Unlike swaps, many of these overlap."""
        self.line(f"store atomic {value}, {word} release, align 8")

    def fence(self) -> None:
        self.line("fence seq_cst")

    def read(self, word: Val) -> Val:
        return self.emit(I64, f"load atomic i64, {word} seq_cst, align 8")

    def swap(self, word: Val, value: Operand) -> Val:
        return self.emit(I64, f"atomicrmw xchg {word}, {self.lift(value)} seq_cst")

    def add(self, word: Val, value: Operand) -> Val:
        return self.emit(I64, f"atomicrmw add {word}, {self.lift(value)} seq_cst")

    def replace(self, word: Val, old: Operand, new: Operand) -> Val:
        """Whether `word` held `old`, and so now holds `new`."""
        pair = self.emit(I64, f"cmpxchg {word}, {self.lift(old)}, {self.lift(new)} seq_cst seq_cst")
        return self.emit(BIT, f"extractvalue {{i64, i1}} {pair.name}, 1")

    # The system

    def invoke(self, function: Val, *arguments: Operand) -> Val:
        """Calls a function of words or pointers, which all 64-bit conventions pass alike."""
        words = [self.lift(argument) for argument in arguments]
        return self.call(function.to(PTR), I64, *words)

    def acquire(self, lock: Val, microseconds: Operand = -1) -> Val:
        return self.invoke(self.shared[Shared.ACQUIRE], lock, microseconds, 0).to(I32).equals(1)

    def now(self) -> Val:
        """Nanoseconds, as `time.perf_counter_ns` counts them."""
        clock, frequency, out = (
            self.shared[Shared.CLOCK],
            self.shared[Shared.CLOCK_FREQUENCY],
            self._temporary,
        )

        def posix() -> list[Val]:
            self.invoke(clock, self.shared[Shared.CLOCK_ID], out)
            return [out[0] * 10**9 + out[1]]

        def windows() -> list[Val]:
            self.invoke(clock, out)
            return [out[0] // frequency * 10**9 + out[0] % frequency * 10**9 // frequency]

        return self.either(frequency.equals(0), posix, windows)[0]

    def flush_denormals(self) -> Callable[[], None]:
        """Returns what undoes it."""
        if compiler.IS_ARM:
            before = self.call("llvm.aarch64.get.fpcr", I64)
            self.call("llvm.aarch64.set.fpcr", None, self.lift(_ARM_FLUSHING))
            return lambda: self.call("llvm.aarch64.set.fpcr", None, before)
        if not compiler.IS_X86:
            return lambda: None
        word = self._temporary.pointing_to(I32)

        def set_mode(mode: Operand) -> None:
            word[0] = mode
            self.call("llvm.x86.sse.ldmxcsr", None, word)

        self.call("llvm.x86.sse.stmxcsr", None, word)
        before = word[0]
        set_mode(_X86_FLUSHING)
        return lambda: set_mode(before)

    # Waiting

    def _pause(self) -> None:
        if compiler.IS_X86:
            self.call("llvm.x86.sse2.pause", None)
        elif compiler.IS_ARM:
            self.call("llvm.aarch64.isb", None, self.lift(15, I32))  # `yield` does nothing on most cores.

    def spin(self, ready: Callable[[], Val], done: str, busy: int, polite: int = 0) -> None:
        """Jumps to `done` once `ready()`. It tries for `busy` nanoseconds, then `polite` more giving way."""
        self.exit_if(ready(), done)
        began, tired = self.now(), self.new_label()
        with self.forever():
            with self.loop(0, _PAUSES_PER_CLOCK_READ):
                self._pause()
                self.exit_if(ready(), done)
            waited = self.now() - began
            self.exit_if(waited > busy + polite, tired)
            with self.when(waited > busy):
                self.invoke(self.shared[Shared.GIVE_WAY])
        self.end_at(tired)

    def sleep(self, sleeper: Val, ready: Callable[[], Val], microseconds: Operand = -1) -> None:
        """Until `wake` or the timeout, unless `ready()`. Whoever clears ASLEEP decides: a waker releases."""
        asleep, lock, awake = sleeper + Sleeper.ASLEEP, sleeper[Sleeper.LOCK], self.new_label()
        self.swap(asleep, 1)
        with self.when(~ready()):
            self.exit_if(self.acquire(lock, microseconds), awake)
        with self.when(self.swap(asleep, 0).equals(0)):
            self.acquire(lock)
        self.end_at(awake)

    def wake(self, sleeper: Val) -> None:
        """To follow the atomic write that makes the sleeper ready."""
        with self.when(self.read(sleeper + Sleeper.ASLEEP).differs(0)):
            with self.when(self.swap(sleeper + Sleeper.ASLEEP, 0).differs(0)):
                self.invoke(self.shared[Shared.RELEASE], sleeper[Sleeper.LOCK])


class Routine(Kernel):
    """A function of the executor's, which is compiled and cached as kernels are."""

    arity: ClassVar[int]
    counted: ClassVar[bool] = False

    def body(self, k: Native, *parameters: Any) -> Operand:
        raise NotImplementedError

    def source(self, symbol: str, isa: Isa) -> str:
        k = Native(symbol, self.arity)
        k.leave(self.body(k, *k.parameters))
        return k.source()

    def address(self) -> int:
        return jit.addresses_of([self], ISAS["generic"])[0]

    def function(self, *, keep_gil: bool = False) -> Callable[..., int]:
        """A brief routine should `keep_gil`: getting it back from a busy thread takes 5 ms."""
        prototype = ctypes.PYFUNCTYPE if keep_gil else ctypes.CFUNCTYPE
        return prototype(ctypes.c_int64, *[ctypes.c_void_p] * self.arity)(self.address())
