"""Checks what a caller gives a model, and converts it to arrays."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from tallow.driver.device import Device
from tallow.driver.device_arrays import DeviceArray
from tallow.errors import InputError, ShapeError
from tallow.ir.program import Program, TensorInfo
from tallow.runtime.values import listed, unknown_name

_PYTHON_DATA = (list, tuple, range, bool, int, float, complex, str, bytes)
_TEXT_KINDS = "OSUT"
_MAP_ENTRIES: dict[str, Any] = {"O": str, "f": (float, int, numbers.Real, np.bool_)}  # By the dtype's kind.


class FeedChecker:
    def __init__(self, program: Program, device: Device) -> None:
        self._device = device
        self._required = list(program.inputs)
        self._declared = {info.name: info for info in (*program.inputs, *program.overridable)}
        # What an array must have to need no closer look: a dtype, a rank, and sizes on certain axes.
        self._plain = {
            info.name: (info.dtype, len(info.shape), _fixed_sizes(info.shape))
            for info in self._required
            if info.dtype is not None and info.shape is not None and not info.container
        }

    def checked(self, feeds: Any) -> dict[str, Any]:
        """The feeds as arrays, dicts, lists and None. Arrays are not copied unless they must be."""
        if type(feeds) is dict and len(feeds) == len(self._required) and self._are_plain(feeds):
            return feeds.copy()
        if not isinstance(feeds, Mapping):
            example = ", ".join(f"{info.name!r}: array" for info in self._required)
            raise InputError(f"the feeds are a {type(feeds).__name__}", remedy=f"pass a dict: {{{example}}}")
        for name in feeds:
            if name not in self._declared:
                raise unknown_name("input", name, [info.name for info in self._required])
        absent = [info for info in self._required if info.name not in feeds]
        if missing := [info for info in absent if "optional" not in info.container]:
            raise InputError(
                f"the feeds are missing {listed(info.name for info in missing)}",
                remedy="feed " + ", ".join(f"{info.name!r} as {_described(info)}" for info in missing),
            )
        converted = {name: self._converted(self._declared[name], value) for name, value in feeds.items()}
        return converted | {info.name: None for info in absent}

    def _converted(self, info: TensorInfo, value: Any) -> Any:
        """A Tensor on a GPU stays there. Anything on the host may feed any device."""
        array = value if type(value) is np.ndarray else _kept_on_device(value)
        if not isinstance(array, DeviceArray) or "sequence" in info.container or info.map_keys:
            return converted_feed(info, value)
        if array.device is not self._device:
            cause = (
                f"the input {info.name!r} is on {array.device.name}, but the model is on {self._device.name}"
            )
            raise InputError(cause, remedy=f"move it with .to({self._device.name!r})")
        _tensor(info, np.broadcast_to(np.zeros((), array.dtype), array.shape))
        return array

    def _are_plain(self, feeds: dict[str, Any]) -> bool:
        for name, array in feeds.items():
            if type(array) is not np.ndarray or name not in self._plain:
                return False
            (dtype, rank, fixed), shape = self._plain[name], array.shape
            if array.dtype != dtype or len(shape) != rank:
                return False
            for axis, size in fixed:
                if shape[axis] != size:
                    return False
        return True


def _kept_on_device(value: Any) -> Any:
    if value is None or isinstance(value, (*_PYTHON_DATA, dict, np.ndarray, np.generic)):
        return value
    from tallow.lazy import evaluation  # Late, as most programs feed no tensors and need not import it.

    return evaluation.device_array(value)


def _fixed_sizes(shape: tuple) -> list[tuple[int, int]]:
    return [(axis, size) for axis, size in enumerate(shape) if isinstance(size, int)]


def _described(info: TensorInfo) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in info.shape or ())
    tensor = ("an array" if info.dtype is None else str(info.dtype)) + (
        "" if info.shape is None else f"[{sizes}]"
    )
    if info.map_keys:
        values = "string" if info.dtype == np.dtype(object) else info.dtype
        tensor = f"a dict from {info.map_keys} to {values}"
    return f"a list of {tensor}" if "sequence" in info.container else tensor


def converted_feed(info: TensorInfo, value: Any) -> Any:
    if value is None and "optional" in info.container:
        return None
    is_list = isinstance(value, list | tuple)
    if value is None or ("sequence" in info.container and not is_list):
        cause = f"the input {info.name!r} is {'None' if value is None else 'not a list'}"
        raise InputError(cause, remedy=f"feed it as {_described(info)}")
    if info.map_keys:
        return [_map(info, each) for each in value] if "sequence" in info.container else _map(info, value)
    if "sequence" in info.container:
        # Exporters declare one element's shape even for sequences whose elements differ.
        return [_tensor(info._replace(shape=None), element) for element in value]
    return _tensor(info, value)


def _map(info: TensorInfo, value: Any) -> dict[Any, Any]:
    """A new dict of Python's own strings and numbers."""
    remedy = f"feed it as {_described(info)}"
    if not isinstance(value, Mapping):
        raise InputError(f"the input {info.name!r} is a {type(value).__name__}, not a dict", remedy=remedy)
    columns = []
    key_dtype = np.dtype(object if info.map_keys == "string" else np.int64)
    for role, given, dtype in (("key", value.keys(), key_dtype), ("value", value.values(), info.dtype)):
        kinds = _MAP_ENTRIES.get("f" if dtype is None else dtype.kind, numbers.Integral)
        for entry in given:
            if not isinstance(entry, kinds):
                raise InputError(f"the input {info.name!r} has the {role} {entry!r:.60}", remedy=remedy)
        try:
            columns.append(np.array(list(given), dtype).tolist())
        except OverflowError as error:
            raise InputError(f"a {role} of the input {info.name!r} is too large", remedy=remedy) from error
    return dict(zip(*columns, strict=True))


def _tensor(info: TensorInfo, value: Any) -> np.ndarray:
    try:
        array = _as_array(value, info.dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError, BufferError) as error:
        cause = f"the input {info.name!r} does not convert to {_described(info)}: {error}"
        raise InputError(cause, remedy="feed a NumPy array, or a tensor that is on the CPU") from error
    if info.dtype is not None and array.dtype != info.dtype:
        raise InputError(
            f"the input {info.name!r} is {array.dtype}, but the model takes {info.dtype}",
            remedy=f"convert it with .astype({str(info.dtype)!r})",
        )
    if info.shape is not None:
        _check_shape(info, info.shape, array.shape)
    return array


def _as_array(value: Any, dtype: np.dtype | None) -> np.ndarray:
    if isinstance(value, _PYTHON_DATA) and dtype is not None and not isinstance(value, np.generic):
        found = np.asarray(value)
        if dtype.hasobject:
            return np.array(value, object) if found.dtype.kind in _TEXT_KINDS or not found.size else found
        # Python's numbers have no width, but a fraction is not an integer and text is not a number.
        allowed = {"b": "b", "i": "biu", "u": "biu", "c": "biufc"}.get(dtype.kind, "biuf")
        if found.size and found.dtype.kind not in allowed:
            raise TypeError(f"it holds {found.dtype.name} values")
        return np.array(value, dtype)
    if hasattr(value, "detach") and hasattr(value, "requires_grad"):
        value = value.detach()
        if dtype is not None and str(value.dtype) == f"torch.{dtype.name}" == "torch.bfloat16":
            return np.asarray(value.float()).astype(dtype)  # NumPy has no such type to receive it as.
    if not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        value = np.from_dlpack(value)
    array = np.asarray(value)
    if array.dtype.kind in _TEXT_KINDS and (dtype is None or dtype.hasobject):
        return array.astype(object, copy=False)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _check_shape(info: TensorInfo, declared: tuple, shape: tuple[int, ...]) -> None:
    def fits(candidate: tuple[int, ...]) -> bool:
        return len(candidate) == len(declared) and all(
            wanted == size or not isinstance(wanted, int)
            for wanted, size in zip(declared, candidate, strict=True)
        )

    if fits(shape):
        return
    if fits((1, *shape)):
        remedy = "add a batch axis with x[None]"
    elif len(shape) == 4 and fits((shape[0], shape[3], shape[1], shape[2])):
        remedy = "put the channels first with x.transpose(0, 3, 1, 2)"
    elif len(shape) == 4 and fits((shape[0], shape[2], shape[3], shape[1])):
        remedy = "put the channels last with x.transpose(0, 2, 3, 1)"
    elif len(shape) != len(declared):
        remedy = f"give it rank {len(declared)}"
    else:
        remedy = "give it the declared sizes, or export the model with dynamic axes"
    cause = f"the input {info.name!r} has shape {list(shape)}, but the model takes {_described(info)}"
    raise ShapeError(cause, remedy=remedy)
