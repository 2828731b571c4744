"""Picks from `library.wgsl` the functions that a shader calls."""

from __future__ import annotations

import functools
import re
from importlib import resources

_CALL = re.compile(r"\b(\w+)\(")


@functools.cache
def _functions() -> dict[str, tuple[str, set[str]]]:
    """Each function's source and the names that it calls."""
    text = re.sub(r"//.*", "", resources.files(__package__).joinpath("library.wgsl").read_text("utf-8"))
    sources = [f"fn {rest.strip()}\n" for rest in re.split(r"^fn ", text, flags=re.MULTILINE)[1:]]
    return {_CALL.findall(source)[0]: (source, set(_CALL.findall(source))) for source in sources}


def functions_for(source: str) -> str:
    functions, wanted, chosen = _functions(), set(_CALL.findall(source)), []
    for name in reversed(functions):  # Each only calls those above it.
        if name in wanted:
            chosen.append(functions[name][0])
            wanted |= functions[name][1]
    return "".join(reversed(chosen))
