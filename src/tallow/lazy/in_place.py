"""`inplace=True`. Tensors never change, which only matters to a program that reads the input again."""

from __future__ import annotations

from typing import Any

from tallow.lazy.cells import VIEWS, Cell
from tallow.lazy.sites import calling_site, warn


def mark(input: Any, name: str) -> None:
    """For after the op has been recorded. In PyTorch a view would change its base too."""
    if not isinstance(input, Cell):
        warn(f"{name} with inplace=True does not change a {type(input).__name__}; use its result")
        return
    file, line, _ = calling_site()
    input._overwritten = culprit = f"{name} with inplace=True at {file}:{line}"
    while (step := input._step) and step[0][0] in VIEWS:
        input = step[1][0]
        input._overwritten = culprit


def warn_of_read(cell: Cell) -> None:
    culprit, cell._overwritten = cell._overwritten, ""
    warn(
        f"this tensor went to {culprit} and still has its old values, as tallow's tensors never change; "
        "use the result, as in x = relu(x)"
    )
