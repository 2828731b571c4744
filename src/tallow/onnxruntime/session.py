"""InferenceSession."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import tallow
from tallow.frontends.onnx.files import ModelSource
from tallow.onnxruntime import editing, errors
from tallow.onnxruntime.binding import IOBinding
from tallow.onnxruntime.environment import DEFAULTS
from tallow.onnxruntime.feeds import converted
from tallow.onnxruntime.memory import CPU_MEMORY, OrtMemoryInfo
from tallow.onnxruntime.metadata import ModelMetadata, NodeArg, model_metadata
from tallow.onnxruntime.options import RunOptions, SessionOptions
from tallow.onnxruntime.providers import Choice, choose
from tallow.onnxruntime.shapes import node_args
from tallow.onnxruntime.values import OrtValue

Feeds = Mapping[str, Any]
_ONLY_ARRAYS = {np.ndarray}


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
        self._sess_options = options = copy.copy(sess_options or SessionOptions())
        shared = 0 if options.use_per_session_threads else DEFAULTS.threads
        self.__threads = max(shared or options.intra_op_num_threads, 0) or None
        fallback = int(kwargs.get("enable_fallback", 1)) == 1
        choice = choose(providers or options._providers, provider_options, fallback=fallback)
        try:
            source = editing.configured(os.path.abspath(path_or_bytes) if is_path else path_or_bytes, options)
        except tallow.TallowError as error:
            raise errors.translated(error) from None
        self.__open(source, choice)

        program: Any = self.__model._opened().program
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = node_args(
            source, options, program.inputs, program.outputs, program.overridable
        )
        self._model_meta = model_metadata(program.metadata)
        self.__output_names = [info.name for info in program.outputs]
        self.__declared = declared = {info.name: info for info in (*program.inputs, *program.overridable)}
        self.__scalars = [name for name, info in declared.items() if info.shape == () and not info.container]
        # These are fed, so that the caller's later changes to them count.
        added = options._initializers
        self.__defaults = {info.name: added[info.name] for info in program.overridable if info.name in added}
        self.__always_converts = self.__defaults or any(info.dtype == object for info in declared.values())
        if options.optimized_model_filepath:
            editing.save(source, options)
        self.__profiler: Any = None
        if options.enable_profiling:
            from tallow.onnxruntime.profiling import Profiler

            self.__profiler = Profiler(options.profile_file_prefix)
            self.__write_profile = weakref.finalize(self, self.__profiler.write)

    def __open(self, source: ModelSource, choice: Choice) -> None:
        try:
            self.__model = tallow.load(source, choice.device, self.__threads)
        except tallow.TallowError as error:
            raise errors.translated(error) from None
        self.__source = source
        self._providers, self._provider_options = list(choice.options), choice.options

    def __adapted(self, feeds: Feeds) -> Feeds:
        if self.__always_converts or set(map(type, feeds.values())) != _ONLY_ARRAYS:
            feeds = converted({**self.__defaults, **feeds}, self.__declared)
        for name in self.__scalars:
            if getattr(feeds.get(name), "ndim", 0):  # onnxruntime takes any shape for a declared scalar.
                source = editing.without_shapes(self.__source, self.__scalars)
                self.__open(source, Choice(self.__model.device, self._provider_options))
                self.__scalars = []
                break
        return feeds

    def __run(self, names: Any, feeds: Feeds, options: RunOptions | None, out: Feeds | None = None) -> list:
        if names is not None and not isinstance(names, list | str):
            names = list(names)
        names = names or self.__output_names
        chosen = None if names == self.__output_names else names
        try:
            if type(feeds) is dict or isinstance(feeds, Mapping):
                feeds = self.__adapted(feeds)
            if options is None and self.__profiler is None:
                results = self.__model.run(feeds, chosen, out=out)
            else:
                with options._call() if options else contextlib.nullcontext() as interrupt:
                    call = functools.partial(self.__model.run, feeds, chosen, out=out, timeout=interrupt)
                    profiler = self.__profiler
                    results = profiler.run(call, self._providers[0]) if profiler else call()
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
        iobinding._receive(self.__run(list(iobinding._outputs), iobinding._inputs, run_options, out or None))

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self._outputs_meta)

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
            self.__open(self.__source, choice)

    def enable_fallback(self) -> None:
        """Does nothing: a call that fails is never tried on another device."""

    def disable_fallback(self) -> None:
        """Does nothing: a call that fails is never tried on another device."""

    def end_profiling(self) -> str:
        """Writes the profile and gives its path, or "" if none is being recorded."""
        profiler, self.__profiler = self.__profiler, None
        return self.__write_profile() or "" if profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        return self.__profiler.start_ns if self.__profiler else 0
