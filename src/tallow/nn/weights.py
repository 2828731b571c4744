"""Where layers get their parameters."""

from __future__ import annotations

import copy
import difflib
import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tallow.driver import pool, registry, trace
from tallow.driver.device import Device
from tallow.errors import InputError, ModelError
from tallow.formats import pytorch_files, safetensors_files
from tallow.formats.mapped_files import BFLOAT16, Contents, Malformed, MappedFile
from tallow.ir.types import FLOAT32
from tallow.lazy import dtypes
from tallow.lazy.arguments import shape_of
from tallow.lazy.creation import Where, holding, tensor
from tallow.lazy.evaluation import freeze
from tallow.lazy.tensors import Tensor

# A number to fill with, or a function of a random generator and a shape.
Initial: TypeAlias = float | Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

# Where training scripts put the state dict, the best first.
_USUAL_GROUPS = ("params_ema", "params", "state_dict", "model_state_dict", "model")
_MAX_KEYS_COMPARED = 2000


def Parameter(data: Any, device: Where = None) -> Tensor:
    """`data` as a weight: plans fix its shape, and keep it packed for their kernels."""
    weight = tensor(data, device=device)
    freeze(weight)
    return weight


def uniform(fan_in: int) -> Initial:
    """PyTorch's default."""
    bound = 1 / math.sqrt(max(fan_in, 1))
    return lambda random, shape: (random.random(shape, FLOAT32) * 2 - 1) * bound


def normal(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return random.standard_normal(shape, FLOAT32)


def is_needed(key: str) -> bool:
    """False for what PyTorch saves only to go on training."""
    return not key.endswith("num_batches_tracked")


def _read(file: mmap.mmap) -> Contents:
    if file[:4] == b"PK\3\4":
        return pytorch_files.read_zip(file)
    if file[8:9] == b"{":
        return safetensors_files.read(file)
    if file[0] == 0x80:
        return pytorch_files.read_old(file)
    raise Malformed("it is neither a safetensors file nor a PyTorch checkpoint")


def _copied(tensors: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    for name, each in tensors.items():
        key = f"{prefix}{name}"
        if isinstance(each, Mapping):
            yield from _copied(each, f"{key}.")
            continue
        try:
            yield key, pool.copy_of(dtypes.host_array(each, None))
        except InputError as error:
            raise InputError(f"{key!r} is not a weight: {error.cause}", remedy="leave it out") from None


def _computable(array: np.ndarray) -> np.ndarray:
    if array.dtype == BFLOAT16:
        return np.asarray(np.left_shift(array["bfloat16"], 16, dtype=np.uint32)).view(FLOAT32)
    if array.dtype.kind == "b":
        return np.asarray(array.view(np.uint8) != 0)
    return array.astype(FLOAT32 if array.dtype.kind == "f" else dtypes.checked(array.dtype), copy=False)


class Weights:
    """Tensors by dotted key, seen from under a prefix: `weights / "body.0"` is a view further in.

    Floats of any width come out as float32.
    """

    def __init__(self, tensors: Mapping[str, Any], *, device: Where = None) -> None:
        """From arrays, or the tensors of tallow or PyTorch. They are copied."""
        if not isinstance(tensors, Mapping):
            cause = f"weights can't be made from a {type(tensors).__name__}"
            raise InputError(cause, remedy="give a dict of arrays, or use Weights.open(path)")
        self._arrays = dict(_copied(tensors))
        self._file: MappedFile | None = None
        self._taken: dict[str, Tensor] = {}
        self._source, self._prefix = "the weights", ""
        self._groups: Sequence[str] = ()  # The file's, in the view that `open` returns.
        self._random: np.random.Generator | None = None
        self.device: Device = registry.device(device)

    @classmethod
    def open(cls, path: str | os.PathLike[str], key: str | None = None, *, device: Where = None) -> Weights:
        """Maps a safetensors or PyTorch file. Of a nested checkpoint it gives the part under `key`.

        Without a `key` that is "params_ema", "params", "state_dict" and the like, or the only part.
        """
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"the path is a {type(path).__name__}", remedy="give the name of a file")
        weights = cls({}, device=device)
        weights._source = repr(os.fspath(path))
        try:
            with trace.span("load", "weights"):
                weights._file = MappedFile(os.fspath(path))
                weights._arrays, groups = _read(weights._file.pages)
        except Malformed as error:
            remedy = "check that the download is whole, or save the model's state_dict() again as safetensors"
            raise ModelError(f"can't read weights from {weights._source}: {error}", remedy=remedy) from None
        if key is not None:
            if not len(weights / key):
                tops = ", ".join(map(repr, list(dict.fromkeys(k.split(".")[0] for k in weights))[:20]))
                raise ModelError(
                    f"there is nothing under {key!r} in {weights._source}", remedy=f"use one of {tops}"
                )
            return weights / key
        usual = [group for group in _USUAL_GROUPS if group in groups]
        if usual or (len(groups) == 1 and len(weights / groups[0]) == len(weights)):
            weights = weights / (usual or groups)[0]
            weights._groups = groups
        return weights

    @classmethod
    def fresh(cls, seed: int | None = None, *, device: Where = None) -> Weights:
        """Makes each weight when it is first asked for, as PyTorch would initialise it."""
        weights = cls({}, device=device)
        weights._random = np.random.default_rng(seed)
        return weights

    def _full_key(self, name: str | int) -> str:
        """A group of the file can still be named after `open` has entered one."""
        key, first = str(name), str(name).split(".")[0]
        inner = f"{self._prefix}{first}."
        is_group = first in self._groups and not any(f"{each}.".startswith(inner) for each in self._arrays)
        return key if is_group else self._prefix + key

    def __truediv__(self, name: str | int) -> Weights:
        inner = copy.copy(self)
        if name != "":
            inner._prefix, inner._groups = f"{self._full_key(name)}.", ()
        return inner

    def keys(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in self._arrays if key.startswith(self._prefix)]

    def items(self) -> list[tuple[str, Tensor]]:
        return [(key, self[key]) for key in self]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __bool__(self) -> bool:
        return True

    def __contains__(self, name: str) -> bool:
        return self._full_key(name) in self._arrays

    def __getitem__(self, name: str) -> Tensor:
        return self.get(name)

    def __repr__(self) -> str:
        under = f" under {self._prefix[:-1]!r}" if self._prefix else ""
        return f"<Weights: {len(self)} tensors{under} of {self._source}>"

    def shape(self, name: str) -> tuple[int, ...]:
        """This reads no data."""
        return self._array(self._full_key(name), None).shape

    def get(self, name: str, shape: Sequence[int] | None = None, initial: Initial | None = None) -> Tensor:
        """The parameter called `name`, which must have `shape`. Fresh weights make it from `initial`."""
        key, wanted = self._full_key(name), None if shape is None else shape_of(shape)
        if key not in self._arrays and self._random and wanted is not None:
            pool.check_fits([(wanted, FLOAT32)])
            initial = uniform(math.prod(wanted[1:])) if initial is None else initial
            made = initial(self._random, wanted) if callable(initial) else initial
            self._arrays[key] = pool.copy_of(np.broadcast_to(np.asarray(made, FLOAT32), wanted))
        array = self._array(key, wanted)
        if key not in self._taken:
            self._taken[key] = Parameter(holding(self._value(array), self.device))
        return self._taken[key].to(self.device)

    def _value(self, array: np.ndarray) -> np.ndarray:
        return self._file.detached(array, _computable, pool.copy_of) if self._file else _computable(array)

    def unused(self) -> list[str]:
        """The keys that nothing has asked for: a sign that a network is not the checkpoint's."""
        return [key for key in self if self._prefix + key not in self._taken and is_needed(key)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what is under the prefix as a safetensors file."""
        safetensors_files.write(path, {key: self._value(self._arrays[self._prefix + key]) for key in self})

    def _array(self, key: str, wanted: tuple[int, ...] | None) -> np.ndarray:
        array = self._arrays.get(key)
        if array is None:
            needed = "" if wanted is None else f" of shape {list(wanted)}"
            cause = f"there is no weight {key!r}{needed} in {self._source}"
            raise ModelError(cause, remedy=f"check the layer's name and its prefix. {self._nearest(key)}")
        if wanted is not None and array.shape != wanted:
            cause = (
                f"{key!r} has the shape {list(array.shape)} in {self._source}, but {list(wanted)} is needed"
            )
            raise ModelError(cause, remedy=f"check the layer's sizes and its name. {self._nearest(key)}")
        return array

    def _nearest(self, key: str) -> str:
        def shared_start(other: str) -> int:
            return next((at for at, (a, b) in enumerate(zip(key, other, strict=False)) if a != b), len(key))

        others = sorted((each for each in self._arrays if each != key), key=shared_start, reverse=True)
        similar = [each for each in others[:_MAX_KEYS_COMPARED] if len(each) < 4 * len(key) + 40]
        nearest = difflib.get_close_matches(key, similar, 3, 0)
        listed = ", ".join(f"{each!r} {list(self._arrays[each].shape)}" for each in nearest)
        return f"The nearest keys are {listed}" if nearest else "There are no other keys"


def or_fresh(weights: Weights | None, device: Where) -> Weights:
    """A layer's source of weights, from its arguments."""
    if weights is not None and not isinstance(weights, Weights):
        cause = f"weights is a {type(weights).__name__}"
        raise InputError(cause, remedy="give nn.Weights.open(path) or nn.Weights(dict), narrowed with /")
    weights = copy.copy(weights) if weights else Weights.fresh()
    if device is not None:
        weights.device = registry.device(device)
    return weights
