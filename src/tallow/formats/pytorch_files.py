"""Reads what `torch.save` wrote, in its zip format or the older one, without torch."""

from __future__ import annotations

import io
import mmap
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tallow.formats import mapped_files
from tallow.formats.inert_pickles import Ignored, Name, PickleReader, set_items
from tallow.formats.mapped_files import (
    BFLOAT16,
    MAX_HEADER_BYTES,
    MAX_KEY_LENGTH,
    MAX_TENSORS,
    Contents,
    Malformed,
    naturals,
    shown,
)
from tallow.formats.zip_members import ZipMembers

MAX_NESTING = 16
_MAX_ENTRIES = 5 * MAX_TENSORS
_OLD_MAGIC = 0x1950A86A20F9469CFC6C

_CODES = {"Float": "f4", "Double": "f8", "Half": "f2", "Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1"}
_STORAGES = {f"torch.{name}Storage": np.dtype(f"<{code}") for name, code in _CODES.items()} | {
    "torch.ByteStorage": np.dtype(np.uint8),
    "torch.BoolStorage": np.dtype(bool),
    "torch.BFloat16Storage": BFLOAT16,
}
_DICTS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
# What training scripts save beside their weights. These are skipped, not built.
_SKIPPED_CLASSES = re.compile(
    r"argparse\.Namespace|_codecs\.encode|pathlib\.(_local\.)?\w*Path|datetime\.(date|datetime|timedelta)"
    r"|(builtins|__builtin__)\.(set|frozenset|dict|list|int|long|float|complex|range|xrange|slice|bytes|bytearray)"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|torch\.(Size|device|bool|b?float\d+|u?int\d+|torch_version\.TorchVersion)"
)


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype
    elements: int


class _Saved(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _look_up(dotted: str) -> Name:
    if dotted in (*_STORAGES, *_DICTS, *_TENSORS, *_PARAMETERS) or _SKIPPED_CLASSES.fullmatch(dotted):
        return Name(dotted)
    raise Malformed(f"it needs {shown(dotted)}, and tallow runs no code from a file")


def _call(callee: Name, arguments: tuple) -> Any:
    if callee.dotted in _DICTS:
        made: dict[str, Any] = {}
        if arguments and type(arguments[0]) is list:  # Python 2 gave an OrderedDict its pairs like this.
            set_items(made, (pair for pair in arguments[0] if type(pair) is list and len(pair) == 2))
            arguments[0].clear()  # Or a file could have one long list copied again and again.
        return made
    if callee.dotted in _PARAMETERS:
        return arguments[0]
    if callee.dotted not in _TENSORS:
        return Ignored()
    storage, offset, shape, strides, *rest = arguments[:7]
    if type(storage) is not _Storage or (len(rest) > 2 and type(rest[2]) is dict and rest[2]):
        raise Malformed("a tensor has no storage, or is a negated or conjugated view")
    (offset,) = naturals([offset], "a tensor's offset")
    return _Saved(
        storage, offset, naturals(shape, "a tensor's shape"), naturals(strides, "a tensor's strides")
    )


def _reader(storages: dict[str, _Storage]) -> PickleReader:
    def fetch(identity: Any) -> _Storage:
        if type(identity) is not tuple or len(identity) < 5 or type(identity[0]) is not str:
            raise Malformed("it refers to something that is no storage")
        _, kind, key, _, count, *view = identity
        if (
            type(kind) is not Name
            or kind.dotted not in _STORAGES
            or type(key) is not str
            or view not in ([], [None])
        ):
            raise Malformed("it has a kind of storage that tallow does not read")
        if len(key) > MAX_KEY_LENGTH:
            raise Malformed(f"a storage's key is over {MAX_KEY_LENGTH} characters long")
        storage = _Storage(key, _STORAGES[kind.dotted], *naturals([count], "a storage's size"))
        if storages.setdefault(key, storage) != storage:
            raise Malformed(f"it describes the storage {shown(key)} in two ways")
        return storage

    return PickleReader(_look_up, _call, fetch)


def read_zip(file: mmap.mmap) -> Contents:
    member = ZipMembers(file, "data.pkl", "torch.save").read
    pickled = member("data.pkl")
    if pickled.size > MAX_HEADER_BYTES:
        raise Malformed(f"its pickle is over {MAX_HEADER_BYTES:,} bytes")
    root = _reader({}).load(io.BytesIO(pickled.tobytes()))
    return _contents(root, lambda storage: member(f"data/{storage.key}", storage.dtype))


def read_old(file: mmap.mmap) -> Contents:
    """Five pickles, and then each storage after its length."""
    storages: dict[str, _Storage] = {}
    stream, reader = io.BytesIO(file[:MAX_HEADER_BYTES]), _reader(storages)
    magic = reader.load(stream)
    if type(magic) is not int or magic != _OLD_MAGIC:
        raise Malformed("it is a pickle, but not one that torch.save wrote")
    _, system, root, keys = (reader.load(stream) for _ in range(4))
    if type(system) is not dict or system.get("little_endian") is not True or type(keys) is not list:
        raise Malformed("it is big-endian, or its header is damaged")
    start, vectors = stream.tell(), {}
    for key in keys[:MAX_TENSORS]:
        storage = storages.get(key) if type(key) is str else None
        if storage is None or int.from_bytes(file[start : start + 8], "little") != storage.elements:
            raise Malformed(f"its storage {shown(key)} is damaged or cut off")
        vectors[key] = mapped_files.vector(file, start + 8, storage.elements, storage.dtype)
        start += 8 + vectors[key].nbytes
    if len(vectors) < len(storages):
        raise Malformed("some of its storages are missing")
    return _contents(root, lambda storage: vectors[storage.key])


def _contents(root: Any, data_of: Callable[[_Storage], np.ndarray]) -> Contents:
    if type(root) is not dict:
        raise Malformed("it holds no dict of tensors")
    arrays: dict[str, np.ndarray] = {}
    groups: dict[str, None] = {}
    entries, pending = 0, [((), root)]  # type: int, list[tuple[tuple[str, ...], dict]]
    for path, nested in pending:
        entries += len(nested)
        if len(path) > MAX_NESTING or entries > _MAX_ENTRIES:
            raise Malformed(f"its dicts nest over {MAX_NESTING} deep, or have over {_MAX_ENTRIES:,} entries")
        for key, value in nested.items():
            if type(value) is dict:
                pending.append(((*path, key), value))
            elif type(value) is _Saved:
                if len(arrays) >= MAX_TENSORS or sum(map(len, (*path, key))) > MAX_KEY_LENGTH:
                    raise Malformed(
                        f"it has over {MAX_TENSORS:,} tensors, or a key over {MAX_KEY_LENGTH} long"
                    )
                data = data_of(value.storage)
                if data.size != value.storage.elements:
                    raise Malformed(f"the data of {shown(key)} does not have its declared size")
                arrays[".".join((*path, key))] = mapped_files.strided(data, *value[1:])
                groups.update(dict.fromkeys(path[:1]))
    return Contents(arrays, list(groups))
