"""A plan at one set of sizes, and Python's part in running it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.device import Arrays, Binding
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Ticket
from tallow.driver.state import outputs_with_state
from tallow.targets.cpu.executor import weights
from tallow.targets.cpu.executor.bound_steps import BoundLayout, BoundSteps, CpuPlan
from tallow.targets.cpu.executor.call import NativeCall
from tallow.targets.cpu.executor.queue import Queue


class CpuBinding(BoundSteps, Binding):
    def __init__(self, plan: CpuPlan, layout: BoundLayout, queue: Queue) -> None:
        super().__init__(plan, layout)
        self._queue = queue
        self._start, self._states = plan.teams.start, plan.template.states
        makers = {type_: (pool.allocator(*type_), *type_) for type_ in set(layout.outputs)}
        self._makers = list(map(makers.__getitem__, layout.outputs))
        self._frozen: weights.FrozenForms | None = None
        if listed := plan.template.frozen.listed:
            needed = plan.template.frozen.needed(layout.jobs).tolist()
            uses = [use if is_needed else None for use, is_needed in zip(listed, needed, strict=True)]
            self._frozen = weights.FrozenForms(plan.store, uses, plan.guarded)
        self._is_plain = plan.teams.reads_arrays and not layout.separate_sizes and bool(layout.outputs)

    def run(
        self,
        inputs: Arrays,
        out: Arrays | None = None,
        interrupt: Interrupt | None = None,
        is_checked: bool = False,
    ) -> Arrays:
        if self._states and not is_checked:
            out = outputs_with_state(self._states, inputs, out, self.outputs)
        if interrupt or trace.listeners or not self._is_plain:
            return self._run_in_steps(inputs, out, interrupt)
        outputs = out or [make(shape, dtype) for make, shape, dtype in self._makers]
        arrays = (*inputs, *outputs, *self._packed(inputs)) if self._frozen else (*inputs, *outputs)
        try:
            status = self._start(self.address, id(arrays), None)
            if status and not NativeCall(self, arrays).resume(status):
                self._run_in_steps(inputs, outputs, None)
        except BaseException:
            self.plan.teams.release(id(arrays))
            raise
        return outputs

    def repeater(self, inputs: Arrays, out: Arrays) -> Callable[[], Arrays]:
        """Checking a decoder's sixty states takes a twentieth of a small model's token."""
        checked = outputs_with_state(self._states, inputs, out, self.outputs)
        return functools.partial(self.run, tuple(inputs), tuple(checked), None, True)

    def _run_in_steps(self, inputs: Arrays, out: Arrays | None, interrupt: Interrupt | None) -> Arrays:
        with trace.span("dispatch"):
            outputs = out or self._new_outputs()
            with trace.span("upload"):
                readable = [pool.dense(array) for array in inputs]
            packed = self._packed(inputs)
            if outputs:
                NativeCall(self, (*readable, *outputs, *self._new_separate(), *packed), interrupt).run()
        return outputs

    def _packed(self, inputs: Arrays) -> weights.Forms:
        return (self._frozen and self._frozen.find(inputs, pack=True)) or ()

    def _new_outputs(self) -> list[np.ndarray]:
        with trace.span("allocation", "outputs"):
            return [make(shape, dtype) for make, shape, dtype in self._makers]

    def _new_separate(self) -> list[np.ndarray]:
        pairs = zip(self.layout.separate_sizes, self.plan.template.separate.values(), strict=True)
        allocate = self.plan.guarded or pool.aligned_bytes
        return [
            np.empty(size // dtype.itemsize, dtype) if dtype.hasobject else allocate(size)
            for size, dtype in pairs
        ]

    def submit(self, inputs: Arrays, out: Arrays | None = None, after: Sequence[Ticket] = ()) -> Ticket:
        if self._states:
            out = outputs_with_state(self._states, inputs, out, self.outputs)
        outputs = out or self._new_outputs()
        size = sum([array.nbytes for array in (*inputs, *outputs)])
        packed = self._frozen.find(inputs, pack=False) if self._frozen else ()

        def in_python(interrupt: Interrupt) -> Arrays:
            return self.run(inputs, outputs, interrupt)

        if packed is None or not self._is_plain or self.plan.guarded:
            return self._queue.post(in_python, size, after)
        return self._queue.post(
            in_python, size, after, NativeCall(self, (*inputs, *outputs, *packed)), outputs
        )


class GuardedBinding(CpuBinding):
    """For tests of kernels: every buffer, and each step's scratch, lies against a page that faults."""

    rehearsal: Binding | None = None  # Runs first, and its results are dropped.

    def run(
        self,
        inputs: Arrays,
        out: Arrays | None = None,
        interrupt: Interrupt | None = None,
        is_checked: bool = False,
    ) -> Arrays:
        if self._states and not is_checked:
            out = outputs_with_state(self._states, inputs, out, self.outputs)
        if self.rehearsal:
            spare = [array.copy() if at in self._states else array for at, array in enumerate(inputs)]
            self.rehearsal.run(spare, None, interrupt)
        allocate = self.plan.guarded
        assert allocate is not None
        inputs = [array if array.dtype.hasobject else weights.copy_into(allocate, array) for array in inputs]
        outputs = out or self._new_outputs()
        guarded = [
            array if array.dtype.hasobject else allocate(array.nbytes).view(array.dtype).reshape(array.shape)
            for array in outputs
        ]
        for source, target in self._states.items():
            guarded[target] = inputs[source]
        self._run_in_steps(inputs, guarded, interrupt)
        for array, result in zip(outputs, guarded, strict=True):
            array[...] = result
        return outputs
