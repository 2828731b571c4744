"""The state of one lowering, and the dispatches that it makes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.ir import sizes
from tallow.ir.formula import Formula, identity
from tallow.ir.graph import Graph, Op
from tallow.ir.memory import Buffer, View
from tallow.ir.sizes import Dim, Shape
from tallow.ir.types import FLOAT32, TensorType
from tallow.ops.builder import constant
from tallow.targets.gpu.codegen.builder import Kernel
from tallow.targets.gpu.codegen.tensors import Output, in_memory_order, lone_number
from tallow.targets.gpu.codegen.types import STORED
from tallow.targets.gpu.kernels import elementwise
from tallow.targets.gpu.kernels.lookup import FAULT_WORDS, Faults
from tallow.targets.gpu.profiles import Profile
from tallow.targets.shared import strides
from tallow.targets.shared.layout import constant_view, dense_view, temporary
from tallow.targets.shared.lowering import Lowering, Task, copy
from tallow.targets.shared.steps import Packed, Work, is_packable

_MIN_TRANSPOSED = 8  # Along a shorter axis most of a square would be empty.


class Dispatch(NamedTuple):
    """One with no workgroups is left out of a binding: that is how an algorithm is chosen by size."""

    kernel: Kernel
    groups: Dim
    work: Work


class Schedule(NamedTuple):
    steps: list[Dispatch]
    # Buffers of kind "constant" without a value are in one of these three.
    tables: dict[Buffer, tuple[Op, Any]]
    packed: dict[Buffer, Packed]
    faults: Buffer


def number(value: float, rank: int) -> View:
    return constant_view(constant(np.full((1,) * rank, value, FLOAT32)))


def _pad_with_zeros(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    result = np.zeros(shape, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def _without_buffers(x: Any, numbers: dict[Buffer, int]) -> Hashable:
    """All that a kernel's builder can see of `x`, with each buffer as its number."""
    if isinstance(x, View):
        content = lone_number(x)
        number = numbers.setdefault(x.buffer, len(numbers))
        return number, x.buffer.size, None if content is None else content.tobytes(), *x[1:]
    is_nested = isinstance(x, tuple) and not isinstance(x, Formula)
    return tuple([_without_buffers(part, numbers) for part in x]) if is_nested else x


class Context(Lowering):
    def __init__(self, graph: Graph, profile: Profile, *, winograd: bool) -> None:
        super().__init__(graph)
        self.profile, self.winograd = profile, winograd
        self._built: dict[Hashable, tuple[Kernel, list[Buffer]]] = {}
        self.schedule = Schedule([], self.tables, {}, Buffer("constant", 4 * FAULT_WORDS))

    @property
    def faults(self) -> Faults:
        """For the next step."""
        return Faults(self.schedule.faults, len(self.schedule.steps))

    def is_oversized(self, weights: View) -> bool:
        size = weights.buffer.size // weights.dtype.itemsize * STORED[weights.dtype].itemsize
        return is_packable(weights) and sizes.static([size])[0] > self.profile.limits.binding_bytes

    def in_pieces(self, weights: View, axis: int, row_bytes: int) -> list[tuple[int, View]]:
        """Cut along `axis` so that each fits one binding, with where each starts."""
        (rows,), each = (
            sizes.static([weights.shape[axis]]),
            self.profile.limits.binding_bytes // row_bytes // 4 * 4,
        )
        return [
            (at, strides.narrowed(weights, axis, at, min(each, rows - at))) for at in range(0, rows, each)
        ]

    @contextlib.contextmanager
    def share(self, part: Dim, whole: Dim) -> Iterator[None]:
        """The steps added meanwhile do only so much of the task."""
        first = len(self.schedule.steps)
        yield
        for _, _, work in self.schedule.steps[first:] if part != whole else ():
            work.flops, work.traffic = work.flops * part // whole, work.traffic * part // whole

    def built(self, build: Callable[..., Kernel], *arguments: Any) -> Kernel:
        """`build(*arguments)`, called once for all layers that differ in nothing but their buffers."""
        buffers: dict[Buffer, int] = {}
        key = build, _without_buffers(arguments, buffers)
        if key not in self._built:
            self._built[key] = build(*arguments), list(buffers)
        kernel, theirs = self._built[key]
        ours = dict(zip(theirs, buffers, strict=True))
        return kernel._replace(buffers={ours[buffer]: dtype for buffer, dtype in kernel.buffers.items()})

    def step(
        self,
        algorithm: str,
        kernel: Kernel,
        *,
        when: Dim = 1,
        touches: Iterable[View] | None = None,
        declined: Sequence[str] = (),
    ) -> None:
        """Adds the step that does the task's arithmetic or, if it names what it `touches`, one that helps it.

        It runs at the sizes where `when` is 1 and not 0.
        """
        if (groups := kernel.groups * when) == 0:
            return
        helper = touches is not None
        if touches is None:
            assert self.task is not None
            touches = [self.layout[x] for x in (*self.task.inputs, *self.task.operands, self.task.output)]
        self.schedule.steps.append(Dispatch(kernel, groups, self.work(algorithm, touches, declined, helper)))

    def pointwise(self, name: str, formula: Formula, result: View, inputs: Sequence[View]) -> Kernel:
        views = [result, *(strides.broadcast(view, result.shape) for view in inputs)]
        result, *rest = in_memory_order(views)
        return elementwise.pointwise(name, formula, result, rest)

    def add_copy(self, source: View, result: View) -> None:
        to, origin = in_memory_order([result, source])
        last = len(to.shape) - 1
        axis = origin.strides.index(1) if 1 in origin.strides else last
        is_short = any(isinstance(n, int) and n < _MIN_TRANSPOSED for n in (to.shape[axis], to.shape[last]))
        if axis == last or is_short:
            self.step(
                "copy", elementwise.pointwise("copy", identity(to.dtype), to, [origin]), touches=[to, origin]
            )
        else:
            turn = [*(other for other in range(last) if other != axis), axis, last]
            kernel = elementwise.transposing_copy(to.permuted(turn), origin.permuted(turn))
            self.step("transposing copy", kernel, touches=[to, origin])

    def packed(
        self,
        view: View,
        shape: Shape,
        pack: Callable[..., np.ndarray],
        *options: Any,
        dtype: np.dtype | None = None,
    ) -> View:
        """Fixed weights after `pack`, which gives `shape`. That happens once, on the host."""
        type_ = TensorType(view.dtype if dtype is None else dtype, shape)
        buffer = Buffer("constant", type_.size * type_.dtype.itemsize)
        self.schedule.packed[buffer] = Packed(view, pack, options)
        return dense_view(buffer, type_)

    def in_whole_vec4s(self, weights: View, axes: int) -> View:
        """Dense, with zeros to round up each of the last `axes` axes."""
        rank = len(weights.shape)
        shape = (*weights.shape[: rank - axes], *(sizes.round_up(n, 4) for n in weights.shape[rank - axes :]))
        if is_packable(weights):
            return self.packed(weights, shape, _pad_with_zeros, shape)
        result = temporary(TensorType(FLOAT32, shape))
        if shape != weights.shape:
            copy(self, number(0, rank), result)
        copy(self, weights, strides.with_axes(result, weights.shape, result.strides))
        return result

    def output(
        self, task: Task, order: Sequence[int], arrange: Callable[[View], View] | None = None
    ) -> Output:
        """Places the result, in `order` unless it has a destination. A kernel sees the axes in that order."""
        result = self.layout.place(task.output, order)
        views = [result, *(strides.broadcast(self.layout[value], result.shape) for value in task.operands)]
        return Output(
            tuple(arrange(view) if arrange else view.permuted(order) for view in views), task.epilogue
        )
