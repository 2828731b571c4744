"""`tallow.load`: where the front ends for files meet the runtime."""

from __future__ import annotations

import functools
import operator
import time
from typing import Any

from tallow.driver import registry, trace
from tallow.driver.device import Device
from tallow.frontends import onnx, pytorch
from tallow.frontends.onnx.files import ModelSource
from tallow.frontends.onnx.hub import local_source
from tallow.model.model import Model
from tallow.runtime.function import Function
from tallow.runtime.plan_cache import PlanSlot
from tallow.runtime.planned import plan_options
from tallow.support import parallel, settings, system


def load(
    source: Any,
    device: str | Device | None = None,
    threads: int | None = None,
    *,
    winograd: bool = True,
    precision: str = "f32",
) -> Model:
    """Opens an ONNX model or a .pt2 archive from a path, `hf:owner/repo/file`, bytes or a ModelProto.

    Its first call plans and compiles it.
    `threads` defaults to TALLOW_THREADS, or else to one for each physical core that the process may use.
    `winograd=False` keeps to direct convolution and plain matrix products.
    """
    began = time.perf_counter()
    with trace.span("load"), system.fork_safe_lock():  # LLVM is asked about the CPU, under its own lock.
        options = plan_options(threads, winograd=winograd, precision=precision)
        file, chosen = _read_beside_device(local_source(source), device, options.threads)
        open_program = functools.partial(_front_end(file).open_program, file)
        slot = PlanSlot(file, chosen, options) if settings.caches_plans() else None
        program = (slot and slot.read(open_program)) or open_program()
        recipe = functools.partial(load, file, chosen, threads, winograd=winograd, precision=precision)
        function = Function.of(program, chosen, options)
        if slot:
            for guessed in function.variants.known:
                guessed.planned.saved = slot.plan
                guessed.planned.save = functools.partial(slot.write, program, guessed.stage)
    return Model(program, function, recipe, time.perf_counter() - began)


def describe(source: Any) -> onnx.Description:
    """What a model holds, whether or not tallow can run it."""
    file = onnx.open_source(source)
    found: onnx.Description = _front_end(file).describe(file)
    return found


def _front_end(file: ModelSource) -> Any:
    return pytorch if pytorch.is_archive(file) else onnx


def _read_beside_device(source: Any, device: str | Device | None, threads: int) -> tuple[ModelSource, Device]:
    """A process's first device takes as long to import as a model does to read and hash, without the GIL."""
    found: dict[str, Any] = {}
    work = [
        lambda: found.update(device=registry.device(device)),
        lambda: found.update(file=onnx.open_source(source)),
    ]
    parallel.for_each(operator.call, work, threads)
    return found["file"], found["device"]
