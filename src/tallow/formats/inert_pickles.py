"""Reads a pickle as data. It imports nothing, and calls nothing that the file names.

`pickle.Unpickler` with a list of allowed names is not enough: a few bytes can make it allocate
gigabytes for its memo, or overflow the C stack by hashing nested tuples.
"""

from __future__ import annotations

import io
import pickletools
from collections.abc import Callable
from typing import Any, NamedTuple

from tallow.formats.mapped_files import MAX_KEY_LENGTH, Malformed, shown

MAX_OPERATIONS = 1_000_000  # A tensor takes about thirty.


class Name(NamedTuple):
    """A class or function that the pickle refers to."""

    dotted: str


class Ignored:
    """An object that holds no weights."""


_LITERALS = frozenset(
    [
        "BININT",
        "BININT1",
        "BININT2",
        "LONG1",
        "BINFLOAT",
        "BINUNICODE",
        "SHORT_BINUNICODE",
        "BINUNICODE8",
        "BINSTRING",
        "SHORT_BINSTRING",
        "BINBYTES",
        "SHORT_BINBYTES",
        "BINBYTES8",
        "BYTEARRAY8",
        "NONE",
    ]
)
_FRESH: dict[str, Callable[[], Any]] = {
    "EMPTY_DICT": dict,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
    "EMPTY_TUPLE": tuple,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class PickleReader:
    """`look_up` vets a name, `call` stands in for calling one, and `fetch` resolves a persistent id."""

    def __init__(
        self, look_up: Callable[[str], Name], call: Callable[[Name, tuple], Any], fetch: Callable[[Any], Any]
    ) -> None:
        self._look_up, self._call, self._fetch = look_up, call, fetch
        self._operations = 0

    def load(self, stream: io.BytesIO) -> Any:
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        try:
            for opcode, argument, _ in pickletools.genops(stream):
                self._operations += 1
                if self._operations > MAX_OPERATIONS:
                    raise Malformed(f"its pickle has over {MAX_OPERATIONS:,} operations")
                self._step(opcode.name, argument)
            return self._stack.pop()
        except (ValueError, IndexError, KeyError, OverflowError, DeprecationWarning):
            raise Malformed("its pickle is damaged or cut short") from None

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._marked.pop()
        return items

    def _popped(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _step(self, op: str, argument: Any) -> None:
        if op in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if op == "MEMOIZE" else argument] = self._stack[-1]
        elif op == "MARK":
            self._marked.append(self._stack)
            self._stack = []
        elif op in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._popped(1) if op == "APPEND" else self._since_mark()
            if type(self._stack[-1]) is list:
                self._stack[-1] += items
        elif op in ("SETITEM", "SETITEMS"):
            items = self._popped(2) if op == "SETITEM" else self._since_mark()
            set_items(self._stack[-1], zip(items[::2], items[1::2], strict=True))
        elif op in ("BUILD", "POP"):  # An object's attributes are never weights.
            self._stack.pop()
        elif op not in ("PROTO", "FRAME", "STOP"):
            value = self._value(op, argument)
            self._stack.append(value)

    def _value(self, op: str, argument: Any) -> Any:
        if op in _LITERALS:
            return argument
        if op in _FRESH:
            return _FRESH[op]()
        if op in ("BINGET", "LONG_BINGET"):
            return self._memo[argument]
        if op in ("TUPLE", "FROZENSET", *_SHORT_TUPLES):
            return tuple(self._popped(_SHORT_TUPLES[op]) if op in _SHORT_TUPLES else self._since_mark())
        if op in ("GLOBAL", "STACK_GLOBAL"):
            parts = argument.split(" ") if op == "GLOBAL" else self._popped(2)
            return self._look_up(".".join(part[:200] if type(part) is str else "?" for part in parts))
        if op == "BINPERSID":
            return self._fetch(self._stack.pop())
        if op in ("REDUCE", "NEWOBJ"):
            callee, arguments = self._popped(2)
            if type(callee) is not Name or type(arguments) is not tuple:
                raise Malformed("its pickle calls something that is no function")
            return self._call(callee, arguments)
        raise Malformed(f"its pickle uses the operation {shown(op)}, which no state dict needs")


def set_items(target: Any, pairs: Any) -> None:
    """Keys become strings, whose hashes a file can't make collide. Other keys name no weights."""
    if type(target) is dict:
        for key, value in pairs:
            if type(key) is str and len(key) > MAX_KEY_LENGTH:
                raise Malformed(f"it has a key of over {MAX_KEY_LENGTH} characters")
            if type(key) is str or (type(key) is int and key.bit_length() < 64):
                target[str(key)] = value
