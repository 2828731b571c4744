"""What every front end runs on: it finds the variant for a call's values, binds it, and runs its stages."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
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
                results, fresh = self._run_stages(feeds, outputs, interrupt, place)
                with trace.span("readback"):
                    return {name: each if name in fresh else copied(each) for name, each in results.items()}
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
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The results, and those of them that the last graph wrote."""
        wanted = self.output_names if outputs is None else outputs
        if interrupt:
            interrupt.check()
        first = None
        if any(type(each) is not np.ndarray and isinstance(each, DeviceArray) for each in feeds.values()):
            first = self._prepare_on_device(feeds, wanted)
            feeds = feeds if first else on_host(feeds)
        first, values = first or self.prepare(feeds, wanted), dict(feeds)
        fresh = self._run_from(first, values, wanted, interrupt, place)
        if _has_signature(feeds, first.variant.stage) and first.stand_alone(wanted):
            if first.step:
                self._growing = first, None if outputs is None else list(outputs)
            else:
                self.find(feeds, outputs, first)
        return {name: values[name] for name in wanted}, fresh

    def _run_from(
        self,
        call: Call,
        values: dict[str, Any],
        wanted: Sequence[str],
        interrupt: Interrupt | None,
        place: Place | None,
    ) -> dict[str, Any]:
        """Adds the results of this and all later stages to `values`. Returns those of the last graph."""
        while True:
            variant = call.variant
            values.update(fresh := call.run_by_name(values, interrupt, place))
            if host := variant.stage.host:
                with trace.span("host steps", host.origin.kind if host.origin else "", host.origin):
                    host.run(values, _Nested(variant, self.variants, interrupt))
            if not variant.following:
                return {} if host else fresh
            if interrupt:
                interrupt.check()
            call = _stage_call(variant.following, values, wanted)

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


def _stage_call(variants: Variants, values: Feeds, wanted: Sequence[str]) -> Call:
    read, watched, calls = variants.signed
    if (signature := variants.signature(values, read, watched)) is None:
        return Call(*variants.find(values), wanted)
    key = signature, *wanted
    if (call := calls.get(key)) is None:
        call = Call(*variants.find(values), wanted)
        call.expect_arrays()
        calls.put(key, call)
    return call


def _has_signature(feeds: Feeds, stage: Stage) -> bool:
    """Whether names, types and the bytes of watched feeds tell all that a call on `stage` depends on."""
    if not stage.is_whole or not all(isinstance(value, np.ndarray) for value in feeds.values()):
        return False
    return not any(feeds[name].dtype.hasobject for name in stage.watched)


def _with_contents(key: tuple, feeds: Feeds, watched: list[str]) -> tuple:
    return key, *[(name, feeds[name].tobytes()) for name in watched]


class _Nested(NamedTuple):
    """The `Runner` for a variant's host stage. The functions of its loop bodies go with the variant."""

    owner: Variant
    outer: Variants
    interrupt: Interrupt | None

    def run(self, program: Program, feeds: Feeds) -> dict[str, Any]:
        if id(program) not in self.owner.nested:
            made = Function.of(program, self.outer.device, self.outer.options)
            self.owner.nested.setdefault(id(program), (program, made))
        function: Function = self.owner.nested[id(program)][1]
        if call := function.find(feeds, None):
            return call.run_by_name(feeds, self.interrupt)
        if not function.variants.known or function.variants.known[0].stage.is_whole:
            return function._run_stages(feeds, None, self.interrupt, None)[0]
        values = dict(feeds)
        call = _stage_call(function.variants, values, function.output_names)
        function._run_from(call, values, function.output_names, self.interrupt, None)
        return values

    def check_interrupt(self) -> None:
        if self.interrupt:
            self.interrupt.check()
