"""Notices when a module's weights change."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Sequence

import numpy as np
import torch

# Every call compares so many words of each weight, in runs, as each place costs a cache miss.
_PLACES, _RUN = 8, 4
_WORD = 4
_SPREAD = np.sort(np.arange(_PLACES) * 0.6180339887498949 % 1)  # It falls in step with no row length.
_VERSION = operator.attrgetter("_version")


def can_watch(x: torch.Tensor) -> bool:
    """Whether it is dense, and holds a whole aligned word."""
    return (
        x.nbytes >= _WORD
        and x.data_ptr() % _WORD == 0
        and torch._prims_common.is_non_overlapping_and_dense_or_false(x)
    )


class Watch:
    """PyTorch counts writes to a tensor, but not those through `.data` or NumPy, so samples are kept too."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._storages = [x.untyped_storage() for x in weights]
        self._counted = [at for at, x in enumerate(weights) if not x.is_inference()]
        self._addresses, self._versions = self._stamps(weights)
        # One array over all their addresses, so that a single gather reads every sample.
        first = np.array(self._addresses, np.int64).reshape(-1, 1) // _WORD
        counts = np.array([x.nbytes // _WORD for x in weights], np.int64).reshape(-1, 1)
        runs = np.where(counts <= _PLACES * _RUN, np.arange(_PLACES) * _RUN, _SPREAD * counts).astype(
            np.int64
        )
        offsets = (runs.repeat(_RUN, 1) + np.tile(np.arange(_RUN), _PLACES)) % counts
        start = int(first.min()) if weights else 0
        self._places = first - start + offsets
        words = (ctypes.c_uint32 * int(self._places.max(initial=-1) + 1)).from_address(start * _WORD)
        self._words = np.frombuffer(memoryview(words), np.uint32) if weights else np.empty(0, np.uint32)
        self._samples = self._words.take(self._places)
        self._sample_bytes = self._samples.tobytes()

    def _stamps(self, weights: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        counted = weights if len(self._counted) == len(weights) else [weights[at] for at in self._counted]
        return list(map(torch.Tensor.data_ptr, weights)), list(map(_VERSION, counted))

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """The positions of those that have."""
        addresses, versions = self._stamps(weights)
        if addresses != self._addresses:  # The samples' memory may be gone.
            return {at for at, address in enumerate(addresses) if address != self._addresses[at]}
        samples = self._words.take(self._places)
        if versions == self._versions and samples.tobytes() == self._sample_bytes:
            return set()
        pairs = zip(self._counted, versions, self._versions, strict=True)
        return {at for at, new, old in pairs if new != old} | {
            *np.flatnonzero((samples != self._samples).any(1)).tolist()
        }
