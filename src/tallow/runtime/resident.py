"""Calls whose feeds or outputs stay on a device, so that one model can feed the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tallow.driver.interrupt import Interrupt
from tallow.driver.resident import DeviceArray
from tallow.ir.errors import TallowError
from tallow.runtime.stages import Variants

_LONGEST_SHAPE = 16  # A shorter vector may be a shape or a list of axes, which planning reads.


def on_host(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.numpy() if isinstance(value, DeviceArray) else value for name, value in values.items()
    }


def run_in_place(
    entry: Variants,
    values: Mapping[str, Any],
    wanted: Sequence[str],
    interrupt: Interrupt | None,
    *,
    typical: bool,
    keep: bool,
) -> dict[str, Any] | None:
    """The outputs, on the device if told to `keep` them. None if the model needs its data on the host."""
    hidden = {
        name: value
        for name, value in values.items()
        if isinstance(value, DeviceArray) and (value.ndim > 1 or value.size > _LONGEST_SHAPE)
    }
    shown = {name: np.broadcast_to(np.zeros((), value.dtype), value.shape) for name, value in hidden.items()}
    shown = on_host({**values, **shown})
    try:
        variant, sizes = entry.find(shown, typical=typical)
    except TallowError:
        return None  # The real contents will tell whether it is an error.
    stage, planned = variant.stage, variant.planned
    read = {*stage.pinned, *(value.name for value in stage.graph.inputs if value.elements is not None)}
    if stage.host or stage.following or read & set(hidden) or not set(wanted) <= set(stage.output_names):
        return None
    chosen = None if list(wanted) == stage.output_names else tuple(map(stage.output_names.index, wanted))
    binding = planned.bind(sizes, chosen, interrupt)
    out = [entry.device.empty(shape, dtype) for shape, dtype in binding.outputs] if keep else None
    return dict(zip(wanted, binding.run(variant.inputs(values), out, interrupt), strict=True))
