"""What every front end runs on: it finds the variant for a call's values, binds it, and runs its stages."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import trace
from tallow.driver.device import MAX_BINDINGS, Device, PlanOptions
from tallow.driver.device_arrays import DeviceArray
from tallow.driver.interrupt import Interrupt
from tallow.errors import DeviceError, TallowError
from tallow.ir.program import Program, Stage, StageBuilder
from tallow.runtime.calls import Call, Place
from tallow.runtime.values import Feeds, copied, on_host
from tallow.runtime.variants import Variant, Variants
from tallow.support.checkpoints import checking
from tallow.support.lru import Fifo

_MAX_SHAPE_LENGTH = 16  # A shorter vector may be a shape or a list of axes, which planning reads.
_UNCHECKED = contextlib.nullcontext()


class Function:
    """The stages that `builder` makes, on one device. Any number of threads may use it at once."""

    def __init__(
        self, builder: StageBuilder, device: Device, options: PlanOptions, outputs: Sequence[str] = ()
    ) -> None:
        self.device, self.output_names = device, list(dict.fromkeys(outputs))
        self.variants = Variants(builder, device, options)
        # By signature: a call, or the names of the inputs whose contents extend that signature.
        self.calls: Fifo[Any] = Fifo(MAX_BINDINGS)
        # The latest call and its outputs, while sizes grow evenly. Such calls have no place in `calls`.
        self._growing: tuple[Call, list[str] | None] | None = None

    @staticmethod
    def of(program: Program, device: Device, options: PlanOptions) -> Function:
        function = Function(program.entry, device, options, [info.name for info in program.outputs])
        if guessed := program.guess():
            function.variants.add_guess(guessed, len(program.inputs))
        return function

    def prepare(self, values: Any, wanted: Sequence[str] | None = None) -> Call:
        """The first stage for these values. A front end may keep it in `calls`, by a signature of its own."""
        return Call(*self.variants.find(values), wanted)

    def find(self, feeds: Feeds, outputs: Sequence[str] | None, new: Call | None = None) -> Call | None:
        """The call that serves feeds of these names and types by itself, which is `new` from now on if given.

        Feeds that have one need no checks. For a small model this is much of a call's time.
        """
        if self._growing and new is None and (call := self._grown(feeds, outputs)):
            return call
        calls = self.calls
        if not calls and new is None:
            return None
        try:
            key: tuple = () if outputs is None else ((type(outputs) is str, *outputs),)
            for name, array in feeds.items():
                # Another kind of array could claim a shape or dtype that it does not convert to.
                key += (name, type(array), array.shape, array.dtype)
            found = calls.get(key) if new is None else calls.put(key, new.variant.stage.watched or new)
            if type(found) is not list:
                return found
            key = _with_contents(key, feeds, found)
            return calls.get(key) if new is None else calls.put(key, new)
        except (AttributeError, TypeError):  # Not a dict of arrays.
            return None

    def _grown(self, feeds: Feeds, outputs: Sequence[str] | None) -> Call | None:
        growing, self._growing = self._growing, None
        if growing and type(feeds) is dict and outputs == growing[1] and (call := growing[0].grown(feeds)):
            self._growing = call, growing[1]
            return call
        return None

    def run(
        self,
        feeds: Feeds,
        outputs: Sequence[str] | None = None,
        interrupt: Interrupt | None = None,
        place: Place | None = None,
    ) -> dict[str, Any]:
        """The results by name, which nothing else refers to. Feeds may be on the device.

        The last graph writes to the arrays that `place` gives. What Python makes is new, and on the host.
        """
        try:
            if call := self.find(feeds, outputs):
                return call.run_by_name(feeds, interrupt, place)
            with trace.span("dispatch"), checking(interrupt.check) if interrupt else _UNCHECKED:
                return self._run_stages(feeds, outputs, interrupt, place)
        except MemoryError as error:
            cause = f"the system ran out of memory: {error}" if str(error) else "the system ran out of memory"
            raise DeviceError(cause, remedy="use a smaller batch or smaller inputs") from error

    def warm(self, weights: bool = False) -> bool:
        """Compiles the known first stages. False if some kernels can only be known from a run."""
        known = self.variants.known
        for variant in known:
            executable = variant.planned.executable()
            if weights:
                executable.pack_weights()
        return bool(known) and all(variant.stage.is_whole for variant in known)

    def _run_stages(
        self, feeds: Feeds, outputs: Sequence[str] | None, interrupt: Interrupt | None, place: Place | None
    ) -> dict[str, Any]:
        wanted, calls = self.output_names if outputs is None else outputs, self.variants.calls
        if interrupt:
            interrupt.check()
        # Every tensor among the feeds is in the signature, so one on a device finds nothing.
        first = known = calls.by_signature.get(calls.signature(feeds, key := tuple(wanted)))
        if first is None and any(isinstance(each, DeviceArray) for each in feeds.values()):
            first = self._prepare_on_device(feeds, wanted)
            feeds = feeds if first else on_host(feeds)
        first, values = first or self.prepare(feeds, wanted), dict(feeds)
        with np.errstate(all="ignore"):
            last = _run_from(self.variants, key, interrupt, values, first, place)
        if first.variant.stage.is_whole:
            self._keep_whole(first, feeds, outputs)
        elif not known and not first.step:  # Sizes that grow evenly will not come again.
            self.variants.keep(first, feeds, key)
        stage = last.variant.stage
        converted = (stage.host and stage.host.conversions) or ()
        fresh = (*stage.output_names, *converted) if stage.is_whole else ()
        with trace.span("readback"):
            return {name: values[name] if name in fresh else copied(values[name]) for name in wanted}

    def _keep_whole(self, call: Call, feeds: Feeds, outputs: Sequence[str] | None) -> None:
        wanted = self.output_names if outputs is None else outputs
        if _has_signature(feeds, call.variant.stage) and call.stand_alone(wanted):
            if call.step:
                self._growing = call, None if outputs is None else list(outputs)
            else:
                self.find(feeds, outputs, call)

    def _prepare_on_device(self, feeds: Feeds, wanted: Sequence[str]) -> Call | None:
        """None if the program needs its feeds on the host."""
        hidden = {
            name: np.broadcast_to(np.zeros((), value.dtype), value.shape)
            for name, value in feeds.items()
            if isinstance(value, DeviceArray) and (value.ndim > 1 or value.size > _MAX_SHAPE_LENGTH)
        }
        try:
            call = self.prepare(on_host({**feeds, **hidden}), wanted)
        except TallowError:
            return None  # The real contents will tell whether it is an error.
        stage = call.variant.stage
        computes_all = stage.is_last and set(wanted) <= set(stage.output_names)
        return call if computes_all and hidden.keys().isdisjoint(stage.watched) else None


def _run_from(
    variants: Variants,
    wanted: tuple[str, ...],
    interrupt: Interrupt | None,
    values: dict[str, Any],
    call: Call | None = None,
    place: Place | None = None,
) -> Call:
    """Adds the results of a stage and of all later ones to `values`. Returns the last one's call."""
    while True:
        if interrupt:
            interrupt.check()
        if call is None:
            calls = variants.calls
            call = calls.by_signature.get(calls.signature(values, wanted))
        if call is None:
            call = Call(*variants.find(values), list(wanted))
            variants.keep(call, values, wanted)
        variant = call.variant
        if place is None:
            call.run_into(values, interrupt)
        else:
            values.update(call.run_by_name(values, interrupt, place))
        if host := variant.stage.host:
            runner = _Nested(variant, variants, interrupt)
            if trace.listeners:  # Even an idle span would slow a loop's trips.
                with trace.span("host steps", host.origin.kind if host.origin else "", host.origin):
                    host.run(values, runner)
            else:
                host.run(values, runner)
        if variant.following is None:
            return call
        variants, call = variant.following, None


def _has_signature(feeds: Feeds, stage: Stage) -> bool:
    """Whether names, types and the bytes of watched feeds tell all that a call on `stage` depends on."""
    if not all(isinstance(value, np.ndarray) for value in feeds.values()):
        return False
    return not any(feeds[name].dtype.hasobject for name in stage.watched)


def _with_contents(key: tuple, feeds: Feeds, watched: list[str]) -> tuple:
    return key, *[(name, feeds[name].tobytes()) for name in watched]


class _Nested(NamedTuple):
    """The `Runner` for a variant's host stage. The stages of its loop bodies go with the variant."""

    owner: Variant
    outer: Variants
    interrupt: Interrupt | None

    def repeater(self, program: Program) -> Callable[[dict[str, Any]], Any]:
        nested = self.owner.nested
        variants = nested.get(program) or nested.setdefault(
            program, Variants(program.entry, self.outer.device, self.outer.options)
        )
        return functools.partial(
            _run_from, variants, tuple([y.name for y in program.outputs]), self.interrupt
        )
