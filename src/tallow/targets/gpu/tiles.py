"""The shapes that a matmul's workgroups can have."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    """A workgroup's block of a matmul, and each thread's part of it, which stays in registers."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int
    slices: int = 1  # Sets of threads that share out the depth, and add up their sums at the end.

    @property
    def high(self) -> int:
        """Threads of a slice, down."""
        return self.rows // self.thread_rows

    @property
    def wide(self) -> int:
        return self.columns // self.thread_columns

    @property
    def threads(self) -> int:
        return self.high * self.wide * self.slices

    @property
    def pitch(self) -> int:
        """From one vec4 of the left side's depth to the next. It puts neighbours in different banks."""
        return self.rows + max(32 // self.depth, 1)

    @property
    def left_vec4s(self) -> int:
        return self.depth // 4 * self.pitch

    @property
    def room(self) -> int:
        """Vec4s of workgroup memory."""
        return max(self.left_vec4s + self.depth * self.columns // 4, self.threads * (self.slices > 1))

    @property
    def shared_bytes(self) -> int:
        return 16 * self.room

    def __str__(self) -> str:
        return (
            f"{self.rows}x{self.columns}x{self.depth}/{self.thread_rows}x{self.thread_columns}x{self.slices}"
        )
