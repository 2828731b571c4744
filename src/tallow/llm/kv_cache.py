"""Which pages of the KV cache hold what. Sequences that start alike share the full pages of that prefix."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from tallow.ops.compose.kv_cache import PAGE_SLOTS as PAGE_SLOTS

_START = -1  # Stands for the page before a sequence's first.
Key = tuple[int, ...]  # The page before a full page, and its own tokens. Together they name the whole prefix.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SLOTS)


def _key(pages: Sequence[int], index: int, tokens: Sequence[int]) -> Key:
    return pages[index - 1] if index else _START, *tokens[index * PAGE_SLOTS : (index + 1) * PAGE_SLOTS]


class Pages:
    """A sequence holds a list of pages. A full one that nobody holds stays known until its room is needed.

    Whoever holds a page holds all that come before it, and lets go from the end. So no page is evicted
    before those whose keys name it.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))  # A stack: memory that was never used stays untouched.
        self._holders = [0] * count
        self._by_key: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)

    def adopt(self, pages: list[int], index: int, tokens: Sequence[int]) -> bool:
        """If some page holds its tokens already, that becomes `pages[index]`, which may be a new end."""
        known = self._by_key.get(_key(pages, index, tokens))
        if known is None:
            return False
        self._holders[known] += 1
        self._idle.pop(known, None)
        self.release(pages[index : index + 1])
        pages[index : index + 1] = [known]
        return True

    def publish(self, pages: list[int], index: int, tokens: Sequence[int]) -> None:
        """`pages[index]` has just been filled. If another got there first, it gives way to that."""
        if not self.adopt(pages, index, tokens):
            self._keys[pages[index]] = key = _key(pages, index, tokens)
            self._by_key[key] = pages[index]
