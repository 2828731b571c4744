"""InferenceSession."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tallow
from tallow.onnxruntime import errors
from tallow.onnxruntime.binding import IOBinding
from tallow.onnxruntime.metadata import ModelMetadata, NodeArg, model_metadata, node_arg
from tallow.onnxruntime.options import RunOptions, SessionOptions
from tallow.onnxruntime.providers import Choice, choose
from tallow.onnxruntime.values import OrtValue, unwrapped

Feeds = Mapping[str, Any]


@functools.cache
def _background(process: int) -> Any:
    """A forked child has none of its parent's threads. An error in a callback goes to the pool's log."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(2, "tallow run_async")


class InferenceSession:
    """Attributes with one underscore are those that clients read from onnxruntime's own sessions.

    The rest are mangled, since subclasses have a `_model` or `_run` of their own.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        self._model_bytes = None if is_path else path_or_bytes
        self._sess_options = options = sess_options or SessionOptions()
        self.__source = os.path.abspath(path_or_bytes) if is_path else path_or_bytes
        self.__threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        self.__open(choose(providers, provider_options))

        program: Any = self.__model._opened().program
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = (
            [node_arg(info, options._sizes) for info in infos]
            for infos in (program.inputs, program.outputs, program.overridable)
        )
        self._model_meta = model_metadata(program.metadata)
        self.__output_names = [info.name for info in program.outputs]
        self.__defaults = {name: unwrapped(value) for name, value in options._initializers.items()}
        if fixed := sorted(set(self.__defaults).difference(info.name for info in program.overridable)):
            cause = f"add_initializer can't replace {fixed}, as they are not among the graph's inputs"
            raise errors.NotImplemented(cause, remedy="list them as inputs, or save them in the model")

    def __open(self, choice: Choice) -> None:
        try:
            self.__model = tallow.load(self.__source, choice.device, self.__threads)
        except tallow.TallowError as error:
            raise errors.translated(error) from None
        self._providers, self._provider_options = list(choice.options), choice.options

    def __run(self, names: Any, feeds: Feeds, options: RunOptions | None, out: Feeds | None = None) -> list:
        chosen = None
        if not names:
            names = self.__output_names
        elif names != self.__output_names:
            chosen = names if isinstance(names, str) else list(names)
        if self.__defaults or (isinstance(feeds, dict) and OrtValue in map(type, feeds.values())):
            feeds = self.__defaults | {name: unwrapped(value) for name, value in feeds.items()}
        try:
            if options is None:
                results = self.__model.run(feeds, chosen, out=out)
            else:
                with options._call() as interrupt:
                    results = self.__model.run(feeds, chosen, out=out, timeout=interrupt)
        except tallow.TallowError as error:
            raise errors.translated(error) from None
        return [results[name] for name in names]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        return self.__run(output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], Any],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error)` on another thread. `error` is "" after a success."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                outputs, problem = self.__run(output_names, feeds, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error) or repr(error)
            callback(outputs, user_data, problem)

        _background(os.getpid()).submit(work).add_done_callback(lambda done: done.result())

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Feeds,
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.__run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._outputs:
            raise errors.InvalidArgument("no output is bound", remedy="call bind_output first")
        out = {name: array for name, array in iobinding._outputs.items() if array is not None}
        iobinding._results = self.__run(list(iobinding._outputs), iobinding._inputs, run_options, out or None)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        choice = choose(providers, provider_options)
        if choice.device is self.__model.device:
            self._providers, self._provider_options = list(choice.options), choice.options
        else:
            self.__open(choice)

    def enable_fallback(self) -> None:
        """Does nothing: a call that fails is never tried on another device."""

    def disable_fallback(self) -> None:
        """Does nothing: a call that fails is never tried on another device."""

    def end_profiling(self) -> str:
        """The path of the profile, which is empty as none is written. See `tallow explain`."""
        return ""
