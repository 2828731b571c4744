"""Inputs from a JSON file, which can hold what NumPy's files can't: maps."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tallow.errors import InputError
from tallow.ir.program import TensorInfo
from tallow.model.feeds import converted_feed
from tallow.runtime.values import unknown_name
from tallow.samples.files import check_readable


def is_json_file(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def read_json_feeds(path: Path, inputs: Sequence[TensorInfo], name: str | None = None) -> dict[str, Any]:
    """The file holds the input `name`, or else an object with inputs by their names."""
    check_readable(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{str(path)!r} is not JSON: {error}", remedy="write it with json.dump") from error
    values, declared = content if name is None else {name: content}, {info.name: info for info in inputs}
    if not isinstance(values, dict):
        cause = f"{str(path)!r} does not name the inputs that it holds"
        raise InputError(cause, remedy='write {"NAME": ...} in it, or give it as NAME=FILE')
    for unknown in values.keys() - declared.keys():
        raise unknown_name("input", unknown, list(declared))
    return {
        name: converted_feed(declared[name], _keyed(declared[name], value)) for name, value in values.items()
    }


def _keyed(info: TensorInfo, value: Any) -> Any:
    """JSON's keys are always strings."""
    if info.map_keys != "int64" or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [_keyed(info, each) for each in value]
    return {int(key) if key.removeprefix("-").isdecimal() else key: each for key, each in value.items()}
