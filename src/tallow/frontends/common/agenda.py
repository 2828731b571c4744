"""Which steps a stage should try. A stage costs only what it imports, however many steps remain."""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tallow.frontends.common.steps import ImportStep


def extended(earlier: ChainMap[str, Any]) -> ChainMap[str, Any]:
    """A map that starts as `earlier` and leaves it alone. Layers of like size merge, so there are few."""
    top, *rest = earlier.maps
    while rest and len(rest[0]) <= 2 * len(top):
        top = {**rest.pop(0), **top}
    return ChainMap({}, top, *rest)


class AgendaItem(NamedTuple):
    position: tuple[int, ...]  # An inlined step's starts with that of the step that it replaces.
    step: ImportStep
    present: int = 0  # How many of its first reads are known to exist.


class _Blocked(NamedTuple):
    """A linked list, which stages can share."""

    entry: AgendaItem
    rest: _Blocked | None


class Agenda:
    """The steps that have not been imported. Each waits under the first name that it lacks, or is due."""

    def __init__(self, earlier: Agenda | None = None) -> None:
        """It goes on from `earlier` without changing it, as a stage may be built many times."""
        self._due: list[AgendaItem] = list(earlier._due) if earlier else []  # A heap.
        self._blocked: ChainMap[str, _Blocked | None] = extended(earlier._blocked) if earlier else ChainMap()
        self._readers: ChainMap[str, int] = extended(earlier._readers) if earlier else ChainMap()
        self.remaining: int = earlier.remaining if earlier else 0

    def add(self, steps: Sequence[ImportStep], position: tuple[int, ...] = ()) -> None:
        for index, step in enumerate(steps):
            self._count(step, 1)
            self.retry(AgendaItem((*position, index), step))

    def remove(self, step: ImportStep) -> None:
        self._count(step, -1)

    def _count(self, step: ImportStep, change: int) -> None:
        self.remaining += change
        for name in step.reads:
            self._readers[name] = self._readers.get(name, 0) + change

    def is_read(self, name: str) -> bool:
        return self._readers.get(name, 0) > 0

    def retry(self, entry: AgendaItem) -> None:
        heapq.heappush(self._due, entry)

    def wake(self, names: Iterable[str]) -> None:
        """Makes the steps due that wait for `names`."""
        for name in names:
            if blocked := self._blocked.get(name):
                self._blocked[name] = None
            while blocked:
                self.retry(blocked.entry)
                blocked = blocked.rest

    def due(self) -> Iterator[AgendaItem]:
        """In the model's order, and including those that become due meanwhile."""
        while self._due:
            yield heapq.heappop(self._due)

    def blocks(self, entry: AgendaItem, exists: Callable[[str], bool]) -> bool:
        """Whether the step lacks something that it reads. It is then kept until that name is woken."""
        reads = entry.step.reads
        for at in range(entry.present, len(reads)):
            if not exists(reads[at]):
                self._blocked[reads[at]] = _Blocked(entry._replace(present=at), self._blocked.get(reads[at]))
                return True
        return False
