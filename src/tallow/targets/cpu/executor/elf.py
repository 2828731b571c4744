"""Loads a kernel's object file on x86-64 Linux without LLVM, which a warm start then never needs.

A kernel is code and constants that find each other by relative addresses, and may call the maths library.
"""

from __future__ import annotations

import struct
import sys

from tallow.support import system

_HEADER = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_X86_64 = 62
_SYMBOLS, _RELOCATIONS, _NO_BITS = 2, 4, 8  # Types of section.
_WRITABLE, _ALLOCATED = 1, 2
_RELATIVE_32 = 2, 4  # R_X86_64_PC32 and R_X86_64_PLT32.
_FAR_JUMP = b"\xff\x25\0\0\0\0"  # To the address that follows it.


def image_of(code: bytes, entry: str) -> tuple[bytearray, int] | None:
    """Bytes that run at any page's address, and where `entry` is in them. None if it needs a real linker."""
    if not code.startswith(_HEADER) or struct.unpack_from("<H", code, 18)[0] != _X86_64:
        return None
    (table,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    sections = list(struct.iter_unpack("<4xIQ8xQQIIQ8x", code[table : table + 64 * count]))
    image, starts = bytearray(), dict[int, int]()
    for number, (kind, flags, offset, size, _, _, alignment) in enumerate(sections):
        if flags & _ALLOCATED:
            if flags & _WRITABLE or kind == _NO_BITS or alignment > system.PAGE:
                return None
            image += bytes(-len(image) % max(alignment, 1))
            starts[number] = len(image)
            image += code[offset : offset + size]

    _, _, offset, size, strings, _, _ = next(each for each in sections if each[0] == _SYMBOLS)
    places, found = list[int | None](), None
    for name_at, section, value in struct.iter_unpack("<I2xHQ8x", code[offset : offset + size]):
        first = sections[strings][2] + name_at
        name = code[first : code.index(0, first)].decode()
        places.append(starts[section] + value if section in starts else None)
        if not section and name and (address := system.math_function(name)):
            places[-1] = len(image)
            image += _FAR_JUMP + struct.pack("<Q", address)
        found = places[-1] if name == entry else found

    for kind, _, offset, size, _, target, _ in sections:
        if kind == _RELOCATIONS and target in starts:
            for at, form, symbol, addend in struct.iter_unpack("<QIIq", code[offset : offset + size]):
                if form not in _RELATIVE_32 or (place := places[symbol]) is None:
                    return None
                struct.pack_into("<i", image, starts[target] + at, place + addend - starts[target] - at)
    return None if found is None else (image, found)


def load(code: bytes, entry: str) -> int | None:
    """The address of `entry`, for the rest of the process's life."""
    linked = image_of(code, entry) if sys.platform == "linux" else None
    if linked is None:
        return None
    address = system.map_code(linked[0])
    return address and address + linked[1]
