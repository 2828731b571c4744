"""A model on a device, with its KV cache: one native call for each step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import pool
from tallow.driver.device import MAX_BINDINGS, Device, PlanOptions
from tallow.errors import DeviceError
from tallow.ir.program import Stage, TensorInfo
from tallow.ir.sizes import static
from tallow.ir.types import FLOAT32, INT32, INT64
from tallow.llm.checkpoints import Checkpoint
from tallow.llm.kv_cache import PAGE_SLOTS
from tallow.runtime.plan_cache import PlanSlot
from tallow.runtime.variants import Variant
from tallow.support import settings
from tallow.support.lru import Lru

DEFAULT_CONTEXT = 16_384  # Or what the model was made for, or what fits, if that is less.
MAX_PROMPT_TOKENS = 256  # In one step.
_QUICKLY_HASHED_BYTES = 256 << 20


class _Files(NamedTuple):
    """What the plan cache knows a model by."""

    data: memoryview
    label: str
    external: dict[str, memoryview]

    def external_file(self, location: str) -> memoryview:
        return self.external[location]


class _Program(NamedTuple):
    stage: Stage
    metadata: int  # The longest sequence that the model was made for.
    inputs: Sequence[TensorInfo] = ()
    overridable: Sequence[TensorInfo] = ()
    outputs: Sequence[TensorInfo] = ()

    def guess(self) -> Stage:
        return self.stage


def _traced(checkpoint: Checkpoint, quantize: str | None, device: Device) -> Any:
    from tallow.llm.tracing import trace_step  # A start from a saved plan needs no layers.

    graph, max_tokens = trace_step(checkpoint, quantize, device)
    return _Program(Stage(graph, [str(position) for position in range(len(graph.outputs))]), max_tokens)


def _plan(
    checkpoint: Checkpoint, quantize: str | None, device: Device, options: PlanOptions
) -> tuple[Variant, int]:
    trace, slot = functools.cache(functools.partial(_traced, checkpoint, quantize, device)), None
    if settings.caches_plans():
        if sum(len(file.data) for file in checkpoint.files if not file.is_known()) > _QUICKLY_HASHED_BYTES:
            trace()  # What it refuses is refused before the wait.
        identity = repr((checkpoint.config.values, quantize, [file.digest for file in checkpoint.files]))
        files = {str(number): file.data for number, file in enumerate(checkpoint.files)}
        slot = PlanSlot(_Files(memoryview(identity.encode()), checkpoint.name, files), device, options)
    program: Any = (slot and slot.read(trace)) or trace()
    variant = Variant(program.guess(), None, device, options)
    if slot:
        variant.planned.saved = slot.plan
        variant.planned.save = functools.partial(slot.write, program, variant.stage)
    return variant, program.metadata


def require_memory(what: str, size: int, remedy: str) -> None:
    if size > (limit := settings.memory_limit()):
        cause = f"{what} would take {size / 1e6:,.1f} MB of memory, and there are {limit / 1e6:,.1f} MB"
        raise DeviceError(cause, remedy=remedy)


class Decoder:
    """For one thread at a time, which fills the start of each of the step's arrays and calls `run`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantize: str | None,
        device: Device,
        options: PlanOptions,
        *,
        context: int | None,
        parallel: int,
        weight_bytes: int,
    ) -> None:
        self._variant, trained = _plan(checkpoint, quantize, device, options)
        graph = self._variant.stage.graph
        (self.vocabulary_size,) = static(graph.outputs[0].shape[1:])
        layers = [(static(graph.inputs[at].shape[1:]), graph.inputs[at].dtype) for at in graph.states]
        page_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layers)
        if context is None:
            affordable = (settings.memory_limit() - weight_bytes) // 2 // page_bytes * PAGE_SLOTS
            context = min(trained, DEFAULT_CONTEXT, max(affordable, PAGE_SLOTS))
        self.context, self.max_tokens, self.pages = context, min(context, trained), -(-context // PAGE_SLOTS)
        size = weight_bytes + self.pages * page_bytes
        require_memory(f"the weights and a context of {context:,} tokens", size, "use a smaller context")
        self._caches = [device.reserve((self.pages, *shape), dtype) for shape, dtype in layers]
        most = MAX_PROMPT_TOKENS + parallel
        self.tokens, self.outputs = np.zeros(most, INT64), np.zeros(most, INT64)
        self.positions, self.sequences = np.zeros(most, INT32), np.zeros(most, INT32)
        self.page_table = np.zeros((parallel, -(-self.max_tokens // PAGE_SLOTS)), INT32)
        self._logits = pool.empty((parallel, self.vocabulary_size), FLOAT32)
        self._steps: Lru[Callable[[], Sequence[np.ndarray]]] = Lru(MAX_BINDINGS)

    def warm(self) -> None:
        """Compiles and packs all that any step can need, and reads each weight once."""
        self._prepare(len(self.tokens), len(self._logits))
        self.run(1, 1)

    def run(self, tokens: int, outputs: int) -> np.ndarray:
        """The logits of the `outputs`, which the next step overwrites."""
        return (self._steps.get((tokens, outputs)) or self._prepare(tokens, outputs))()[0]

    def _prepare(self, tokens: int, outputs: int) -> Callable[[], Sequence[np.ndarray]]:
        inputs: list[Any] = [self.tokens[:tokens], self.positions[:tokens], self.sequences[:tokens]]
        inputs += [self.outputs[:outputs], self.page_table, *self._caches]
        sizes = self._variant.planned.sizes_for(inputs)
        assert sizes is not None, "the graph holds for every size"
        binding = self._variant.planned.bind(sizes)
        if outputs > len(self._logits):
            logits = pool.empty((outputs, self.vocabulary_size), FLOAT32)
            return binding.repeater(inputs, [logits, *self._caches])
        step = binding.repeater(inputs, [self._logits[:outputs], *self._caches])
        return self._steps.put((tokens, outputs), step)
