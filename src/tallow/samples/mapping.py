"""`Model.map`: samples are read and prepared on threads while the model runs."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from typing import Any

import numpy as np

from tallow.errors import InputError, TallowError
from tallow.runtime.values import unknown_name
from tallow.samples.batching import BATCH_SIZE, Batcher, Feeds, Result, Runnable
from tallow.samples.preprocessing import Preprocessing
from tallow.samples.reading import feeds_of, ignored_options, is_picture
from tallow.support import settings


class Mapper:
    def __init__(
        self,
        model: Runnable,
        preprocessing: Preprocessing,
        batch_size: int | None = None,
        outputs: Sequence[str] | None = None,
        threads: int | None = None,
    ) -> None:
        if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
            raise InputError(f"batch_size is {batch_size!r}", remedy="give a whole number from 1 up")
        names = [info.name for info in model.outputs]
        for name in outputs or ():
            if name not in names:
                raise unknown_name("output", name, names)
        self._inputs, self._preprocessing = model.inputs, preprocessing
        self._batcher = Batcher(model, batch_size, outputs)
        self._readers = min(settings.thread_count(threads), batch_size or BATCH_SIZE)
        self._ahead = (batch_size or BATCH_SIZE) + self._readers
        reason = self._batcher.size_ignored
        self._ignored = {"batch_size": reason} if batch_size and reason else {}

    def ignored_options(self, item: Any) -> dict[str, str]:
        """Why each option that was given can't affect `item`."""
        return self._ignored | ignored_options(item, self._inputs, self._preprocessing)

    def results(self, items: Iterable[Any]) -> Iterator[Result]:
        """An item that fails gives its error. If `items` itself raises, earlier results come out first."""
        raised: list[Exception] = []
        pool = ThreadPoolExecutor(self._readers, "tallow-map")
        try:
            yield from self._batcher.results(self._prepared(_snapshots(items, raised), pool))
        finally:
            pool.shutdown(cancel_futures=True)
        if raised:
            raise raised[0]

    def _prepared(self, items: Iterable[Any], pool: ThreadPoolExecutor) -> Iterator[Result]:
        waiting: deque[Future[Result]] = deque()
        for item in items:
            waiting.append(pool.submit(self._prepare, item))
            if len(waiting) > self._ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def _prepare(self, item: Any) -> Result:
        try:
            feeds = feeds_of(item, self._inputs, self._preprocessing)
        except TallowError as error:
            return error
        is_file = isinstance(item, str | os.PathLike)
        return self._without_batch_of_one(feeds) if is_file else feeds

    def _without_batch_of_one(self, feeds: Feeds) -> Feeds:
        """A file is one sample, whether or not it was saved with a batch axis."""
        shapes = {info.name: info.shape for info in self._inputs}
        for name, array in feeds.items():
            shape = shapes.get(name)
            if not shape or array.ndim != len(shape) or len(array) != 1:
                return feeds
        return {name: array[0, ...] for name, array in feeds.items()}


def _snapshots(items: Iterable[Any], raised: list[Exception]) -> Iterator[Any]:
    try:
        yield from map(_snapshot, items)
    except Exception as error:
        raised.append(error)


def _snapshot(item: Any) -> Any:
    """A generator may refill its buffer, or close its picture, before the item's turn comes."""
    if isinstance(item, Mapping):
        return {name: _snapshot(value) for name, value in item.items()}
    if is_picture(item):
        return item.copy()
    if hasattr(item, "__array__"):
        return np.asarray(item.detach() if hasattr(item, "detach") else item).copy()
    return item


def map_model(
    model: Runnable,
    items: Iterable[Any],
    outputs: Sequence[str] | None = None,
    *,
    batch_size: int | None = None,
    return_errors: bool = False,
    **preprocessing: Any,
) -> Iterator[Any]:
    known = [field.name for field in fields(Preprocessing)]
    for name in preprocessing.keys() - set(known):
        raise InputError(f"map has no option {name!r}", remedy=f"for pictures it takes {', '.join(known)}")
    if isinstance(items, str | os.PathLike | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"map was given one {type(items).__name__}", remedy="pass a list or a generator")
    mapper = Mapper(model, Preprocessing(**preprocessing), batch_size, outputs)
    results = mapper.results(_warning_once(mapper, items))
    return results if return_errors else _raising(results)


def _warning_once(mapper: Mapper, items: Iterable[Any]) -> Iterator[Any]:
    warned = set()
    for item in items:
        for name, reason in mapper.ignored_options(item).items():
            if name not in warned:
                warned.add(name)
                warnings.warn(f"map ignores {name}: {reason}", stacklevel=1)
        yield item


def _raising(results: Iterator[Result]) -> Iterator[Feeds]:
    for number, result in enumerate(results):
        if isinstance(result, TallowError):
            result.add_note(f"This was item {number} of those given to map.")
            raise result
        yield result
