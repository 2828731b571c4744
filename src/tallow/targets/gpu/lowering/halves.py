"""Which buffers hold floats in 16 bits, on an adapter that can. Kernels still compute in float32."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tallow.errors import DeviceError
from tallow.ir.graph import Op, Value
from tallow.ir.memory import Buffer
from tallow.ir.sizes import product
from tallow.ir.types import FLOAT16, FLOAT32
from tallow.ops.attention import Attention
from tallow.ops.linear import MatMul
from tallow.ops.movement import Gather
from tallow.ops.packed import PackedMatMul
from tallow.ops.windows import Conv
from tallow.targets.gpu.lowering.context import Schedule
from tallow.targets.shared.layout import constant_view
from tallow.targets.shared.lowering import Task
from tallow.targets.shared.steps import Packed

_MIN_TERMS = 16  # A shorter sum is more often of positions or coordinates, which need their digits.
_MIN_TABLE_ELEMENTS = 1 << 18


def rounded_by(task: Task, op: Op) -> tuple[Value, ...]:
    """What `precision="f16"` rounds: the operands and results of products, and large tables of embeddings."""
    x = task.inputs[0] if task.inputs else task.output
    if isinstance(op, Gather):
        return (x,) if x.is_constant and x.type.size >= _MIN_TABLE_ELEMENTS else ()  # type: ignore[operator]
    if not isinstance(op, Conv | MatMul | PackedMatMul | Attention):
        return ()
    terms = product(task.inputs[1].shape[1:]) if isinstance(op, Conv) else x.shape[-1]
    return () if isinstance(terms, int) and terms < _MIN_TERMS else (*task.inputs[:3], task.output)


def _halved(weights: np.ndarray, pack: Callable[..., np.ndarray], *options: Any) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return pack(weights, *options).astype(FLOAT16)
    except FloatingPointError:
        raise DeviceError("some weights are beyond float16's 65,504", remedy="use precision='f32'") from None


def store_in_halves(schedule: Schedule, rounded: Collection[Buffer]) -> None:
    """That is every float16 buffer, and of the `rounded` float32 ones all but inputs, outputs and tables."""
    dtypes = {buffer: dtype for step in schedule.steps for buffer, dtype in step.kernel.buffers.items()}
    halves = {buffer for buffer, dtype in dtypes.items() if dtype == FLOAT16}
    for buffer, dtype in dtypes.items():
        packed = schedule.packed.get(buffer)
        if dtype != FLOAT32 or (packed.view.buffer if packed else buffer) not in rounded:
            continue
        if packed or (buffer.kind == "constant" and buffer.value):
            view, pack, options = packed or Packed(constant_view(buffer.value), np.asarray)  # type: ignore[arg-type]
            schedule.packed[buffer] = Packed(view, _halved, (pack, *options))
        elif buffer.kind != "temporary":
            continue
        halves.add(buffer)
    programs: dict[tuple, Any] = {}  # Like layers go on sharing one object, which spares hashing it.
    for index, step in enumerate(schedule.steps):
        program, chosen = step.kernel.program, tuple([buffer in halves for buffer in step.kernel.buffers])
        if any(chosen):
            slots = tuple(
                slot._replace(halves=each) for slot, each in zip(program.slots, chosen, strict=True)
            )
            _, changed = programs.setdefault((id(program), chosen), (program, program._replace(slots=slots)))
            schedule.steps[index] = step._replace(kernel=step.kernel._replace(program=changed))
