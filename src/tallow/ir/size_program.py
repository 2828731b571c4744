"""Turns many symbolic sizes into one straight-line Python function, so that binding is quick."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tallow.ir.sizes import Atom, Sym


class SizeProgram:
    """Source for a function of `variables`. Only numbers and names of our own enter the source."""

    def __init__(self, variables: Sequence[Sym]) -> None:
        self._names: dict[Any, str] = {symbol.atom: f"v{i}" for i, symbol in enumerate(variables)}
        self._lines = [f"def program({', '.join(f'v{i}' for i in range(len(variables)))}):"]
        self._objects: dict[str, Any] = {}

    def name(self, size: Any) -> str:
        """An expression for `size`, after the lines that compute what it needs."""
        if type(size) is int:
            return f"({size})"
        if not isinstance(size, Sym):
            self._objects[name := f"c{len(self._objects)}"] = size
            return name
        if size.atom:
            return self._atom_name(size.atom)
        if size not in self._names:
            terms = [
                "*".join([str(factor), *map(self._atom_name, atoms)]) for atoms, factor in size.terms.items()
            ]
            self._assign(size, "+".join(terms))
        return self._names[size]

    def _atom_name(self, atom: Atom) -> str:
        if atom not in self._names:
            if atom.function is None:
                raise KeyError(f"no input gives the size {atom.name}")
            self._assign(atom, f"{self.name(atom.function)}({', '.join(map(self.name, atom.arguments))})")
        return self._names[atom]

    def _assign(self, key: Any, expression: str) -> None:
        self._names[key] = name = f"t{len(self._names)}"
        self.add_line(f"{name} = {expression}")

    def add_line(self, statement: str) -> None:
        self._lines.append(f" {statement}")

    def finish(self, result: str) -> Callable[..., Any]:
        self.add_line(f"return {result}")
        return compiled("\n".join(self._lines), self._objects)


def compiled(source: str, objects: dict[str, Any]) -> Callable[..., Any]:
    """The function keeps these arguments, which are how it is saved."""
    scope = {**objects, "__source__": (source, objects)}
    exec(compile(source, "<sizes>", "exec"), scope)
    return scope.pop("program")


def compile_sizes(variables: Sequence[Sym], sizes: Sequence[Any]) -> Callable[..., list[Any]]:
    """A function from the values of `variables` to the values of `sizes`."""
    program = SizeProgram(variables)
    return program.finish(f"[{', '.join([program.name(size) for size in sizes])}]")
