"""A loaded model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tallow.driver import trace
from tallow.driver.device import Device
from tallow.driver.device_arrays import DeviceArray
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Pending
from tallow.errors import InputError
from tallow.ir.program import Program, TensorInfo
from tallow.model.feeds import FeedChecker
from tallow.model.outputs import Outputs
from tallow.runtime.calls import Call
from tallow.runtime.destinations import Destinations
from tallow.runtime.function import Function
from tallow.runtime.values import Feeds, arrays_in, copied, listed, unknown_name

if TYPE_CHECKING:
    from tallow.timing.report import Report


class _Open(NamedTuple):
    """What `close` lets go of."""

    program: Program
    feeds: FeedChecker
    function: Function
    recipe: Callable[[], Model] | None


class Model:
    """What `tallow.load` returns. Any number of threads may use it at once."""

    def __init__(
        self,
        program: Program,
        function: Function,
        recipe: Callable[[], Model] | None = None,
        load_seconds: float | None = None,
    ) -> None:
        """`recipe` loads the model again in another process."""
        self.inputs: list[TensorInfo] = list(program.inputs)
        self.outputs: list[TensorInfo] = list(program.outputs)
        self.device: Device = function.device
        self._load_seconds, self._output_names = load_seconds, function.output_names
        self._open: _Open | None = _Open(program, FeedChecker(program, self.device), function, recipe)
        self._find: Callable[[Feeds, Sequence[str] | None], Call | None] = function.find

    def run(
        self,
        feeds: Feeds,
        outputs: Sequence[str] | None = None,
        *,
        out: Feeds | None = None,
        timeout: float | Interrupt | None = None,
        on_device: bool = False,
    ) -> dict[str, Any]:
        """The outputs by name: all of them in the model's order, or the chosen `outputs` in theirs.

        `out` maps output names to arrays to fill. After `timeout` seconds the call stops and raises.
        With `on_device` the outputs are Tensors on the model's device, which another model can be fed.
        """
        if out is None and timeout is None and not on_device and (call := self._find(feeds, outputs)):
            return call.run_by_name(feeds)
        interrupt = timeout if timeout is None or isinstance(timeout, Interrupt) else Interrupt(timeout)
        opened, wanted = self._opened(), self._wanted(outputs)
        if out is not None and not on_device and (call := self._find(feeds, wanted)):
            destinations = Destinations(out, self._output_names if wanted is None else wanted)
            return destinations.deliver(call.run_by_name(feeds, interrupt, destinations))
        with trace.span("upload"):
            values = opened.feeds.checked(feeds)
        if out is None:
            return _run(opened.function, values, wanted, on_device, interrupt)
        if on_device:
            raise InputError("out and on_device are both given", remedy="choose one place for the outputs")
        destinations = Destinations(out, self._output_names if wanted is None else wanted)
        return destinations.deliver(opened.function.run(values, wanted, interrupt, destinations))

    def __call__(self, *inputs: Any, **by_name: Any) -> Any:
        """`run` on inputs in the model's order or by name. It gives the only output, or else a tuple.

        The tuple's items can also be had by name: `outputs.logits` or `outputs["logits"]`.
        """
        names = [info.name for info in self.inputs]
        if len(inputs) > len(names):
            cause = f"{len(inputs)} inputs are given, but the model takes {len(names)}"
            raise InputError(cause, remedy=f"give {listed(names)}")
        feeds = dict(zip(names, inputs, strict=False))
        if twice := [name for name in by_name if name in feeds]:
            raise InputError(
                f"the input {twice[0]!r} is given twice", remedy="give it by position or by name"
            )
        results = self.run(feeds | by_name)
        return next(iter(results.values())) if len(results) == 1 else Outputs(results)

    def submit(
        self, feeds: Feeds, outputs: Sequence[str] | None = None, *, on_device: bool = False
    ) -> Pending[dict[str, Any]]:
        """Queues a call and returns at once. The feeds are copied, so the caller may change them."""
        if not on_device and (call := self._find(feeds, outputs)):
            return call.submit_by_name(feeds)
        opened, wanted = self._opened(), self._wanted(outputs)
        feeds = opened.feeds.checked(feeds)
        if not on_device and (call := opened.function.find(feeds, wanted)):
            return call.submit_by_name(feeds)
        with trace.span("upload"):
            values = {name: copied(value) for name, value in feeds.items()}
        size = sum(array.nbytes for array in arrays_in(list(values.values())))
        work = functools.partial(_run, opened.function, values, wanted, on_device)
        return Pending(self.device.enqueue(work, size), dict)

    def explain(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> Report:
        """Runs the model once and says where the time went. Print the report to see it all."""
        from tallow.timing.report import explained

        return explained(self.run, (feeds, outputs), self._load_seconds)

    def map(
        self, items: Iterable[Any], outputs: Sequence[str] | None = None, **options: Any
    ) -> Iterator[Any]:
        """Yields each item's outputs, in order. Items are samples without a batch axis, or picture files.

        `options` are batch_size and return_errors, and for pictures resize, crop, mean, std, layout,
        filter and bgr.
        """
        from tallow.samples.mapping import map_model

        return map_model(self, items, outputs, **options)

    def warm(self, *, weights: bool = True) -> bool:
        """Compiles the model's kernels now. False if some can only be known from a run on real inputs.

        With `weights` it also packs those, for every algorithm that an input size may choose.
        """
        is_complete = self._opened().function.warm(weights)
        self.device.enqueue(lambda interrupt: None).wait_until(float("inf"))  # The queue has code too.
        return is_complete

    def close(self) -> None:
        """Frees the weights and plans once calls in progress have finished. Results stay valid."""
        self._open, self._find = None, lambda feeds, outputs: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        recipe = self._opened().recipe
        if recipe is None:
            raise InputError("this model has no source to pickle", remedy="make it with tallow.load")
        return recipe, ()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in infos) for infos in (self.inputs, self.outputs))
        return f"<{'' if self._open else 'closed '}Model ({inputs}) -> ({outputs}) on {self.device.name}>"

    def _opened(self) -> _Open:
        opened = self._open
        if opened is None:
            raise InputError("this model has been closed", remedy="load it again")
        return opened

    def _wanted(self, outputs: Sequence[str] | None) -> list[str] | None:
        if outputs is None:
            return None
        if not isinstance(outputs, list | tuple):
            raise InputError(f"outputs is {outputs!r}", remedy="pass a list of output names")
        for name in outputs:
            if name not in self._output_names:
                raise unknown_name("output", name, self._output_names)
        return list(dict.fromkeys(outputs))


def _run(
    function: Function, values: Feeds, outputs: list[str] | None, on_device: bool, interrupt: Interrupt | None
) -> dict[str, Any]:
    if not on_device:
        return function.run(values, outputs, interrupt)
    from tallow.lazy.tensors import Tensor

    device = function.device
    results = function.run(values, outputs, interrupt, lambda name, shape, dtype: device.empty(shape, dtype))
    return {
        name: Tensor((value.dtype, value.shape), device, (device.keep(value), None))
        if isinstance(value, np.ndarray | DeviceArray) and not value.dtype.hasobject
        else value
        for name, value in results.items()
    }
