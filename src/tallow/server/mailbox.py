"""Carries a request's tokens from the engine's thread to the event loop.

Each time that the loop wakes it takes a core from the model, and every thread of a step waits for that one.
So the first token and the end go at once, and the tokens between them go together, a frame at a time.
"""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Generic, TypeVar

FRAME_SECONDS = 1 / 20

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    def __init__(self, *, is_streamed: bool) -> None:
        """Unless it `is_streamed`, only an urgent item ends a wait."""
        self._items: deque[Item] = deque()
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._is_streamed, self._is_watched, self._has_given = is_streamed, False, False

    def put(self, item: Item, *, is_urgent: bool = False) -> None:
        """From any thread."""
        self._items.append(item)
        if is_urgent or self._is_watched:
            self._is_watched = False
            self._loop.call_soon_threadsafe(self._woken.set)

    async def take(self) -> list[Item]:
        if self._has_given and self._is_streamed:
            # All streams share their frames, and so their wake-ups.
            frame = (self._loop.time() // FRAME_SECONDS + 1) * FRAME_SECONDS
            timer = self._loop.call_at(frame, self._woken.set)
            await self._woken.wait()
            timer.cancel()
        self._woken.clear()
        self._is_watched = self._is_streamed
        if not self._items:
            await self._woken.wait()
            self._woken.clear()
        self._is_watched, self._has_given = False, True
        return [self._items.popleft() for _ in range(len(self._items))]
