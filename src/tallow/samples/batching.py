"""Runs samples in batches where that gives each sample's own answer, and singly where it might not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from tallow.errors import InputError, ModelError, TallowError
from tallow.ir.program import TensorInfo

Feeds = dict[str, Any]
Result = Feeds | TallowError
BATCH_SIZE = 8
MAX_BATCH_BYTES = 16 << 20


class Runnable(Protocol):
    """What samples need of a model."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]

    def run(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> Feeds: ...

    def warm(self, *, weights: bool = True) -> bool: ...


class Batcher:
    def __init__(self, model: Runnable, size: int | None, outputs: Sequence[str] | None) -> None:
        """A fixed batch is filled with samples, unless `size` allows fewer."""
        self._model, self._outputs = model, outputs
        self._ranks = {info.name: len(info.shape) for info in model.inputs if info.shape is not None}
        fixed = [info.shape[0] for info in model.inputs if info.shape and isinstance(info.shape[0], int)]
        self._fixed = max(fixed, default=None)
        # Where data decides a shape, as in a list of detections, a first axis may only look like the batch.
        self._is_static = model.warm(weights=False)
        self._size = size or self._fixed or BATCH_SIZE
        self.size_ignored = ""  # Why batches can't have the size that was asked for.
        if self._fixed and self._size > self._fixed:
            self._size, self.size_ignored = self._fixed, f"the model has a fixed batch of {self._fixed}"
        elif not self._fixed and not self._is_static and self._size > 1:
            self._size, self.size_ignored = 1, "data decides a shape in the model, so samples run singly"
        self._keeps_samples_apart: bool | None = None

    def results(self, samples: Iterable[Result]) -> Iterator[Result]:
        """One for each sample, in order. An error among the samples stands for its result."""
        held: list[Result] = []
        batch: list[Feeds] = []
        for sample in samples:
            if batch and isinstance(sample, dict) and _signature(sample) != _signature(batch[0]):
                yield from self._flush(held, batch)
            held.append(sample)
            if isinstance(sample, dict):
                batch.append(sample)
            size = sum(getattr(value, "nbytes", 0) for feeds in batch for value in feeds.values())
            if not batch or len(held) >= self._size or size >= MAX_BATCH_BYTES:
                yield from self._flush(held, batch)
        yield from self._flush(held, batch)

    def _flush(self, held: list[Result], batch: list[Feeds]) -> list[Result]:
        results = iter(self._run(batch))
        merged = [next(results) if isinstance(sample, dict) else sample for sample in held]
        held.clear()
        batch.clear()
        return merged

    def _run(self, batch: list[Feeds]) -> list[Result]:
        try:
            if not batch or not self._lacks_batch_axis(batch[0]):
                return [self._model.run(feeds, self._outputs) for feeds in batch]
            if len(batch) == 1 or self._can_batch(batch[0], len(batch)):
                return self._run_stacked(batch)
        except (InputError, ModelError) as error:
            if len(batch) == 1:
                return [error]
        return [result for feeds in batch for result in self._run([feeds])]

    def _lacks_batch_axis(self, feeds: Feeds) -> bool:
        return bool(feeds) and all(
            isinstance(value, np.ndarray) and self._ranks.get(name, value.ndim + 1) == value.ndim + 1
            for name, value in feeds.items()
        )

    def _stacked(self, batch: list[Feeds]) -> tuple[Feeds, int]:
        batch = batch + batch[-1:] * ((self._fixed or 0) - len(batch))
        feeds = {name: np.stack([sample[name] for sample in batch]) for name in batch[0]}
        return self._model.run(feeds, self._outputs), len(batch)

    def _run_stacked(self, batch: list[Feeds]) -> list[Result]:
        outputs, count = self._stacked(batch)
        split = {name for name, value in outputs.items() if self._has_batch_axis(name, value, count)}
        if len(batch) > 1 and len(split) < len(outputs):
            raise ModelError("an output has no batch axis")  # They are run singly instead.
        return [
            {name: _row_of(value, row) if name in split else value for name, value in outputs.items()}
            for row in range(len(batch))
        ]

    def _has_batch_axis(self, name: str, value: Any, count: int) -> bool:
        if isinstance(value, list):  # A classifier gives a map for each row.
            return len(value) == count and isinstance(value[0], dict)
        if not isinstance(value, np.ndarray) or value.shape[:1] != (count,):
            return False
        batch_sizes = {count, *(info.shape[0] for info in self._model.inputs if info.shape)} - {None}
        declared = next(info.shape for info in self._model.outputs if info.name == name)
        return self._is_static or bool(declared and declared[0] in batch_sizes)

    def _can_batch(self, sample: Feeds, count: int) -> bool:
        """Tries, once, whether a sample's answer stays the same beside a larger sample and a smaller one."""
        if self._keeps_samples_apart is None:
            alone: Any = self._run_stacked([sample])[0]
            self._keeps_samples_apart = False  # Also if a batch is refused.
            larger, smaller = (
                {name: unlike(each, sign) for name, each in sample.items()} for sign in (1, -1)
            )
            # At the batch's own size: another size may pack the weights again, for another algorithm.
            company = [[larger], [smaller]] if count == 2 else [[larger, *[smaller] * (count - 2)]]
            trials: list[Any] = [self._run_stacked([sample, *others])[0] for others in company]
            self._keeps_samples_apart = all(
                agree(alone[name], each[name]) for each in trials for name in alone
            )
        return self._keeps_samples_apart


def _row_of(value: Any, row: int) -> Any:
    return value[row] if isinstance(value, list) else value[row, ...].copy()


def _signature(feeds: Feeds) -> list[tuple]:
    return [
        (name, getattr(each, "shape", None), getattr(each, "dtype", None)) for name, each in feeds.items()
    ]


def unlike(value: np.ndarray, sign: int) -> np.ndarray:
    if value.dtype.kind == "f":
        return np.asarray(sign * (1 + 2 * np.abs(value)), value.dtype)
    if value.dtype == np.uint8:
        return np.full_like(value, 255 * (sign > 0))
    return np.zeros_like(value)  # These may be indices, of which only zero is sure to be in range.


def agree(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        first, second = (np.array(list(each.values())) for each in (first, second))
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    tolerance = max(1e-4, 4 * float(np.finfo(first.dtype).eps))
    largest = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    return np.allclose(first, second, rtol=0, atol=tolerance * largest, equal_nan=True)
