"""`tallow.load`: where the ONNX front end meets the runtime."""

from __future__ import annotations

import functools
import time
from typing import Any

from tallow import onnx
from tallow.driver import registry, trace
from tallow.driver.device import Device
from tallow.hub import local_source
from tallow.runtime.model import Model
from tallow.runtime.plan_cache import PlanSlot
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
    with trace.span("load"):
        options = plan_options(threads, winograd=winograd, precision=precision)
        chosen = registry.device(device)
        source = onnx.open_source(local_source(source))
        slot, opener = (
            PlanSlot(source.data, source.label, chosen, options),
            functools.partial(onnx.open_program, source),
        )
        program = slot.read(opener) or opener()
        recipe = functools.partial(load, source, chosen, threads, winograd=winograd, precision=precision)
        # The slot stands for one file's bytes, and knows nothing of weights that lie beside it.
        model = Model(program, chosen, options, recipe, None if source.external else slot)
    model._load_seconds = time.perf_counter() - began
    return model
