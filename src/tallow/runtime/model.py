"""A loaded model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tallow.driver import pool, trace
from tallow.driver.device import Device, PlanOptions
from tallow.driver.interrupt import Interrupt
from tallow.driver.pending import Pending
from tallow.driver.resident import DeviceArray
from tallow.ir.checkpoints import checking
from tallow.ir.errors import DeviceError, InputError
from tallow.ir.program import Program, TensorInfo
from tallow.runtime.destinations import Destinations
from tallow.runtime.feeds import FeedChecker, arrays_in, copied, unknown_name
from tallow.runtime.resident import on_host, run_in_place
from tallow.runtime.routes import Feeds, Routes, converted, named
from tallow.runtime.stages import Variants, run_stages

if TYPE_CHECKING:
    from tallow.runtime.plan_cache import PlanSlot
    from tallow.timing.report import Report

_UNCHECKED = contextlib.nullcontext()


class _Open(NamedTuple):
    """What `close` lets go of."""

    program: Program
    feeds: FeedChecker
    entry: Variants
    routes: Routes
    recipe: Callable[[], Model] | None


class Model:
    """What `tallow.load` returns. Any number of threads may use it at once."""

    def __init__(
        self,
        program: Program,
        device: Device,
        options: PlanOptions,
        recipe: Callable[[], Model] | None = None,
        slot: PlanSlot | None = None,
    ) -> None:
        """`recipe` loads the model again in another process."""
        self.inputs: list[TensorInfo] = list(program.inputs)
        self.outputs: list[TensorInfo] = list(program.outputs)
        self.device = device
        self._load_seconds: float | None = None
        self._output_names = list(dict.fromkeys(info.name for info in program.outputs))
        entry = Variants(program.entry, device, options)
        if guessed := program.guess():
            planned = entry.add(guessed).planned
            if slot:
                planned.saved, planned.save = slot.plan, functools.partial(slot.write, program, guessed)
        self._routes = Routes()
        self._open: _Open | None = _Open(program, FeedChecker(program, device), entry, self._routes, recipe)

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
        if out is None and timeout is None and not on_device and (route := self._routes.find(feeds, outputs)):
            binding, pick, positions, conversions = route
            results, by_name = binding.run(pick(feeds)), {}
            for name, position in positions:
                by_name[name] = results[position]
            return converted(by_name, conversions) if conversions else by_name
        interrupt = timeout if timeout is None or isinstance(timeout, Interrupt) else Interrupt(timeout)
        opened, wanted = self._opened(), self._wanted(outputs)
        with trace.span("upload"):
            values = opened.feeds.checked(feeds)
        if on_device:
            if out is not None:
                raise InputError(
                    "out and on_device are both given", remedy="choose one place for the outputs"
                )
            return self._run_on_device(opened, values, wanted, interrupt)
        destinations = None if out is None else Destinations(out, wanted, values)
        return self._run(opened, values, None if outputs is None else wanted, interrupt, destinations)

    def submit(
        self, feeds: Feeds, outputs: Sequence[str] | None = None, *, on_device: bool = False
    ) -> Pending[dict[str, Any]]:
        """Queues a call and returns at once. The feeds are copied, so the caller may change them."""
        route = None if on_device else self._routes.find(feeds, outputs)
        if route is None:
            opened, wanted = self._opened(), None if outputs is None else self._wanted(outputs)
            feeds = opened.feeds.checked(feeds)
            route = None if on_device else self._routes.find(feeds, wanted)
        with trace.span("upload"):
            if route:
                inputs = [pool.copy_of(array) for array in route.pick(feeds)]
            else:
                values = {name: copied(value) for name, value in feeds.items()}
        if route:
            finish = functools.partial(named, route.positions, route.conversions)
            return Pending(route.binding.submit(inputs), finish)
        size = sum(array.nbytes for array in arrays_in(list(values.values())))
        work = functools.partial(self._run_on_device if on_device else self._run, opened, values, wanted)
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
        from tallow.jobs.mapping import map_model

        return map_model(self, items, outputs, **options)

    def warm(self) -> bool:
        """Compiles the model's kernels now. False if some can only be known from a run on real inputs."""
        variants = self._opened().entry.known
        for variant in variants:
            variant.planned.executable()
        self.device.enqueue(lambda interrupt: None).wait_until(float("inf"))  # The queue has code too.
        hosts = [variant.stage.host for variant in variants if variant.stage.host]
        is_staged = any(variant.following for variant in variants) or any(
            not host.conversions for host in hosts
        )
        return bool(variants) and not is_staged

    def close(self) -> None:
        """Frees the weights and plans once calls in progress have finished. Results stay valid."""
        self._open, self._routes = None, Routes()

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

    def _wanted(self, outputs: Sequence[str] | None) -> list[str]:
        if outputs is None:
            return self._output_names
        if not isinstance(outputs, list | tuple):
            raise InputError(f"outputs is {outputs!r}", remedy="pass a list of output names")
        for name in outputs:
            if name not in self._output_names:
                raise unknown_name("output", name, self._output_names)
        return list(dict.fromkeys(outputs))

    def _run(
        self,
        opened: _Open,
        values: dict[str, Any],
        outputs: list[str] | None,
        interrupt: Interrupt | None,
        destinations: Destinations | None = None,
    ) -> dict[str, Any]:
        try:
            if route := opened.routes.find(values, outputs):
                return route.run(values, interrupt, destinations)
            if any(isinstance(value, DeviceArray) for value in values.values()):
                if results := self._run_in_place(opened, values, outputs, interrupt, keep=False):
                    return destinations.deliver(results) if destinations else results
                values = on_host(values)
            with trace.span("dispatch"), checking(interrupt.check) if interrupt else _UNCHECKED:
                return self._run_stages(opened, values, outputs, interrupt, destinations)
        except MemoryError as error:
            cause = f"the system ran out of memory: {error}" if str(error) else "the system ran out of memory"
            raise DeviceError(cause, remedy="use a smaller batch or smaller inputs") from error

    def _run_on_device(
        self, opened: _Open, values: dict[str, Any], outputs: list[str] | None, interrupt: Interrupt | None
    ) -> dict[str, Any]:
        from tallow.lazy.tensors import Tensor

        results = self._run_in_place(opened, values, outputs, interrupt, keep=True)
        if results is None:
            results = self._run(opened, on_host(values), outputs, interrupt)
        return {
            name: Tensor((value.dtype, value.shape), self.device, (self.device.keep(value), None))
            if isinstance(value, np.ndarray | DeviceArray) and not value.dtype.hasobject
            else value
            for name, value in results.items()
        }

    def _run_in_place(
        self,
        opened: _Open,
        values: dict[str, Any],
        outputs: list[str] | None,
        interrupt: Interrupt | None,
        *,
        keep: bool,
    ) -> dict[str, Any] | None:
        if not all(isinstance(value, np.ndarray | DeviceArray) for value in values.values()):
            return None
        typical = len(values) == len(opened.program.inputs)
        return run_in_place(
            opened.entry, values, self._wanted(outputs), interrupt, typical=typical, keep=keep
        )

    def _run_stages(
        self,
        opened: _Open,
        values: dict[str, Any],
        outputs: list[str] | None,
        interrupt: Interrupt | None,
        destinations: Destinations | None,
    ) -> dict[str, Any]:
        wanted = self._output_names if outputs is None else outputs
        are_tensors = all(isinstance(value, np.ndarray) for value in values.values())
        found, fresh, shortcut = run_stages(
            opened.entry,
            values,
            wanted,
            interrupt,
            typical=are_tensors and len(values) == len(opened.program.inputs),
            place=destinations.place if destinations else None,
        )
        if shortcut and are_tensors:
            opened.routes.remember(values, outputs, shortcut, wanted)
        with trace.span("readback"):
            results = {name: fresh[name] if name in fresh else copied(found[name]) for name in wanted}
        return destinations.deliver(results) if destinations else results
