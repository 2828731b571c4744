"""Bind groups and dispatches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import trace
from tallow.support.lru import Lru
from tallow.targets.gpu.executor.memory import DeviceMemory, Lease, Slab
from tallow.targets.gpu.executor.template import BoundLayout, Launch, Template
from tallow.targets.wgpu import native
from tallow.targets.wgpu.stream import WgpuStream

_MAX_BIND_GROUPS = 4  # For each step. Calls in flight take turns with a few sets of buffers.


class Pipeline(NamedTuple):
    wrapper: Any
    handle: int
    layout: Any  # Of its bind group.


class WgpuLauncher:
    """Bind groups name one uniform buffer, so they serve every size. It holds one layout at a time."""

    def __init__(
        self,
        gpu: Any,
        memory: DeviceMemory,
        stream: WgpuStream,
        template: Template,
        pipelines: Sequence[Pipeline],
        max_groups: int,
    ) -> None:
        self._gpu, self._memory, self._stream = gpu, memory, stream
        self._template, self._pipelines, self._max_groups = template, pipelines, max_groups
        self._uniforms: Lease | None = None
        self._loaded: BoundLayout | None = None
        self._bind_groups: dict[int, Lru[Any]] = {}

    def recording(
        self, layout: BoundLayout, launches: Sequence[Launch], slabs: Mapping[int, Slab]
    ) -> Callable[[], None]:
        template, stream = self._template, self._stream
        self._uniforms = self._uniforms or self._memory.take(template.uniform_bytes, "uniform", lasting=True)
        uniforms, dispatches, pieces = self._uniforms.slab, [], []
        for step, first, end, *_ in launches:
            group = self._bind_group(step, tuple([slabs[number] for number in template.uses[step]]), uniforms)
            rows = -(-(end - first) // self._max_groups)
            dispatches.append(
                (self._pipelines[step].handle, native.handle(group), -(-(end - first) // rows), rows, group)
            )
            offset = template.blocks[step][0]
            if (first, end) != (0, layout.words[offset // 4 + 1]):
                pieces.append((np.array([first, end], np.uint32), offset))

        def record() -> None:
            if self._loaded is not layout:
                self._loaded = None
                stream.write(uniforms, layout.words)
                self._loaded = layout
            for words, offset in pieces:  # One has its submission to itself.
                self._loaded = None
                stream.write(uniforms, words, offset)
            into = stream.compute_pass()
            for pipeline, group, across, down, _ in dispatches:
                native.set_pipeline(into, pipeline)
                native.set_bind_group(into, 0, group, 0, None)
                native.dispatch(into, across, down, 1)

        return record

    def _bind_group(self, step: int, slabs: tuple[Slab, ...], uniforms: Slab) -> Any:
        if step not in self._bind_groups:
            self._bind_groups[step] = Lru(_MAX_BIND_GROUPS)
        if known := self._bind_groups[step].get(slabs):
            return known
        with trace.span("bind", "bind group"):
            offset, size = self._template.blocks[step]
            resources = [{"buffer": uniforms.buffer, "offset": offset, "size": size}]
            resources += [{"buffer": slab.buffer} for slab in slabs]
            entries = [{"binding": at, "resource": resource} for at, resource in enumerate(resources)]
            group = self._gpu.create_bind_group(layout=self._pipelines[step].layout, entries=entries)
        return self._bind_groups[step].put(slabs, group)
