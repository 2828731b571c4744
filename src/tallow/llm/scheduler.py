"""Continuous batching: which sequences run, and how many of their tokens go into the next step."""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

import numpy as np

from tallow.llm.kv_cache import PAGE_SLOTS, Pages, pages_for

# Streams wait for a whole step, so prompts get less of one that they share.
MAX_PROMPT_TOKENS_BESIDE_STREAMS = 64


class Sequence:
    def __init__(self, tokens: list[int], *, reuses_prefix: bool = True) -> None:
        self.tokens, self.reuses_prefix = tokens, reuses_prefix
        self.prompt_tokens = len(tokens)
        self.cached_tokens = 0  # Of the prompt, that were not computed for it.
        self.computed = 0  # So many tokens are in its pages.
        self.pages: list[int] = []
        self.row = -1  # Of the page table, while it runs.

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """First come, first served. When pages run out, the youngest waits again and is later computed anew."""

    def __init__(self, pages: int, page_table: np.ndarray, max_prompt_tokens: int) -> None:
        """It keeps `page_table` up to date. No sequence may outgrow a row of that, nor `pages`."""
        self.pages, self._table, self._max_prompt_tokens = Pages(pages), page_table, max_prompt_tokens
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self._free_rows = list(reversed(range(len(page_table))))

    @property
    def free_rows(self) -> int:
        return len(self._free_rows)

    def remove(self, sequence: S) -> None:
        if sequence.row < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        self._drop_pages(sequence)

    def next_step(self) -> list[tuple[S, int]]:
        """Sequences, each with how many of its pending tokens to compute."""
        self._grow()
        while self.waiting and self._free_rows and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        step = [(sequence, 1) for sequence in self.running if sequence.pending == 1]
        if len(step) < len(self.running):
            step += self._prompt_chunks(has_streams=bool(step))
        return step

    def advance(self, sequence: S, count: int) -> None:
        """Those tokens have been computed."""
        before = sequence.computed // PAGE_SLOTS
        sequence.computed += count
        for index in range(before, sequence.computed // PAGE_SLOTS):
            self.pages.publish(sequence.pages, index, sequence.tokens)
            self._table[sequence.row, index] = sequence.pages[index]

    def _prompt_chunks(self, *, has_streams: bool) -> list[tuple[S, int]]:
        room = min(self._max_prompt_tokens, MAX_PROMPT_TOKENS_BESIDE_STREAMS if has_streams else 1 << 30)
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        chunks: dict[S, int] = {}
        for sequence in prompts:
            self._catch_up(sequence)
        for sequence in prompts:  # Short ones may pass a long one, and take up to half of the step.
            if sum(chunks.values()) + sequence.pending <= room // 2:
                chunks[sequence] = sequence.pending
        room -= sum(chunks.values())
        for sequence in prompts:
            if room and sequence not in chunks:
                chunks[sequence] = min(sequence.pending, room)
                room -= chunks[sequence]
        return list(chunks.items())

    def _skip_known_pages(self, sequence: S) -> int:
        """Gives how many tokens that spares. The last is always computed, for its logits."""
        before, index = sequence.computed, sequence.computed // PAGE_SLOTS
        end = (len(sequence.tokens) - 1) // PAGE_SLOTS if sequence.reuses_prefix else 0
        while index < end and self.pages.adopt(sequence.pages, index, sequence.tokens):
            index += 1
            sequence.computed = index * PAGE_SLOTS
        return sequence.computed - before

    def _catch_up(self, sequence: S) -> None:
        """Another sequence may have computed more of the same prefix since the last step."""
        if skipped := self._skip_known_pages(sequence):
            self._table[sequence.row, : len(sequence.pages)] = sequence.pages
            if len(sequence.tokens) == sequence.prompt_tokens:
                sequence.cached_tokens += skipped

    def _admit(self, sequence: S) -> bool:
        skipped = self._skip_known_pages(sequence)
        missing = pages_for(len(sequence.tokens)) - len(sequence.pages)
        # Each running sequence keeps a page to grow into, or this one would be sent back at once.
        if missing + len(self.running) > self.pages.available:
            self._drop_pages(sequence)
            return False
        sequence.pages += [self.pages.take() for _ in range(missing)]
        sequence.row = self._free_rows.pop()
        self._table[sequence.row, : len(sequence.pages)] = sequence.pages
        if len(sequence.tokens) == sequence.prompt_tokens:
            sequence.cached_tokens = skipped
        return True

    def _grow(self) -> None:
        for sequence in self.running:  # It loses only its end meanwhile.
            if len(sequence.tokens) <= len(sequence.pages) * PAGE_SLOTS:
                continue
            while not self.pages.available and sequence.row >= 0:
                self.remove(youngest := self.running[-1])
                self.waiting.appendleft(youngest)
            if sequence.row >= 0:
                self._table[sequence.row, len(sequence.pages)] = page = self.pages.take()
                sequence.pages.append(page)

    def _drop_pages(self, sequence: S) -> None:
        self.pages.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.row = [], 0, -1
