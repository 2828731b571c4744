"""`tallow.load`: where the ONNX front end meets the runtime."""

from __future__ import annotations

import functools
import operator
import time
from typing import Any

from tallow import onnx
from tallow.driver import parallel, registry, settings, system, trace
from tallow.driver.device import Device
from tallow.hub import local_source
from tallow.model.model import Model
from tallow.onnx.files import Source
from tallow.runtime.function import Function
from tallow.runtime.plan_cache import PlanSlot, digest_of
from tallow.runtime.planned import plan_options


def load(
    source: Any,
    device: str | Device | None = None,
    threads: int | None = None,
    *,
    winograd: bool = True,
    precision: str = "f32",
) -> Model:
    """Opens an ONNX model from a path, `hf:owner/repo/file`, bytes or a ModelProto.

    Its first call plans and compiles it.
    `threads` defaults to TALLOW_THREADS, or else to every CPU that the process may use.
    `winograd=False` keeps to direct convolution.
    """
    began = time.perf_counter()
    with trace.span("load"), system.fork_safe_lock():  # LLVM is asked about the CPU, under its own lock.
        options = plan_options(threads, winograd=winograd, precision=precision)
        file, digest, chosen = _read_beside_device(local_source(source), device, options.threads)
        open_program = functools.partial(onnx.open_program, file)
        slot = PlanSlot(file.data, digest, file.label, chosen, options) if digest else None
        program = (slot and slot.read(open_program)) or open_program()
        recipe = functools.partial(load, file, chosen, threads, winograd=winograd, precision=precision)
        function = Function.of(program, chosen, options)
        # The slot stands for one file's bytes, and knows nothing of weights that lie beside it.
        if slot and not file.external:
            for guessed in function.variants.known:
                guessed.planned.saved = slot.plan
                guessed.planned.save = functools.partial(slot.write, program, guessed.stage)
    return Model(program, function, recipe, time.perf_counter() - began)


def _read_beside_device(
    source: Any, device: str | Device | None, threads: int
) -> tuple[Source, bytes, Device]:
    """A process's first device takes as long to import as a model does to read and hash, without the GIL."""
    found: dict[str, Any] = {}

    def read() -> None:
        found["file"] = file = onnx.open_source(source)
        found["digest"] = digest_of(file.data, threads) if settings.caches_plans() else b""

    parallel.for_each(operator.call, [lambda: found.update(device=registry.device(device)), read], threads)
    return found["file"], found["digest"], found["device"]
