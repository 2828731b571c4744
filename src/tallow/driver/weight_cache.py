"""Packed weights on disk. A later process maps them, and so shares their pages with every other.

The forms that one binding made lie in one file. Each of a model's own files has a note that lists them.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Container, Mapping, Sequence

import numpy as np

from tallow.driver import kernel_cache, pool, snapshots, trace
from tallow.driver.snapshots import Snapshot
from tallow.support import fingerprints, system

Index = dict[str, tuple[str, int, int]]  # For each form its file's digest, its offset and its size.


class SavedForms:
    """For some forms, given by their fingerprints with the snapshots that they are made from."""

    def __init__(self, origins: Mapping[str, Sequence[Snapshot]]) -> None:
        cached = {key: [file.digest for file in files if file.is_cached] for key, files in origins.items()}
        # The smallest weights are copied out of their file. They go with the others.
        first = next((digests[0] for digests in cached.values() if digests), None)
        self._notes: dict[str, str] = {}
        if first and (code := fingerprints.package_digest()):
            for key, digests in cached.items():
                parts = digests[0] if digests else first, code, np.__version__
                self._notes[key] = hashlib.sha256(repr(parts).encode()).hexdigest()[:40]

    def read(self, tables: Container[str]) -> dict[str, np.ndarray]:
        """The bytes of those that are in the cache. Of `tables` a call may read only a few rows."""
        if not self._notes:
            return {}
        with trace.span("cache load", "weights"):
            index = {key: place for note in set(self._notes.values()) for key, place in _index(note).items()}
            places = {key: index[key] for key in self._notes if key in index}
            files = {digest: snapshots.cached(digest) for digest in {place[0] for place in places.values()}}
            found = {}
            for each in filter(None, files.values()):
                each.use_huge_pages(0, len(each.data), wanted=True)
            for key, (digest, offset, size) in places.items():
                if file := files[digest]:
                    found[key] = np.frombuffer(file.data, pool.BYTE, size, offset)
                    if key in tables and size > 2 * system.HUGE_PAGE:
                        file.use_huge_pages(offset, size, wanted=False)
                    pool.host_pool.count(found[key], size)
        return found

    def write(self, forms: Mapping[str, np.ndarray]) -> None:
        if not self._notes:
            return
        parts, places, end = [], {}, 0
        for key, form in forms.items():
            if form.size and not form.dtype.hasobject and not snapshots.holding(form):
                parts += [pool.as_bytes(form), np.zeros(-form.nbytes % pool.ALIGNMENT, pool.BYTE)]
                places[key], end = (end, form.nbytes), end + form.nbytes + len(parts[-1])
        with trace.span("pack", "save"):
            if parts and fingerprints.is_package_unchanged() and (file := snapshots.store(parts)):
                for note in {self._notes[key] for key in places}:
                    added = {
                        key: (file.digest, *at) for key, at in places.items() if self._notes[key] == note
                    }
                    content = pickle.dumps(_index(note) | added)
                    kernel_cache.write(note, "a list of packed weights", content, kernel_cache.NOTE)


def _index(note: str) -> Index:
    try:
        return pickle.loads(kernel_cache.read(note, kernel_cache.NOTE))
    except kernel_cache.Miss:
        return {}
