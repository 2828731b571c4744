"""The table of ATen's importers.

An importer's parameters after the first are those of the op's schema, with its defaults. Their annotations
say what it takes. A number that the graph computes arrives as a `Number` where one is allowed, else as a
symbolic size where one is allowed, and else ties the graph to its present value.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ForwardRef, Literal, TypeVar

import numpy as np

from tallow.errors import ModelError
from tallow.frontends.common.lowering import ImportContext
from tallow.ir.graph import Value
from tallow.ir.sizes import Sym

Function = TypeVar("Function", bound=Callable[..., Any])

# Modules of `importers`, loaded in this order until an op is found.
FAMILIES = (
    "scalars",
    "views",
    "elementwise",
    "activations",
    "products",
    "normalization",
    "creation",
    "movement",
    "windows",
    "reductions",
    "indexing",
    "attention",
    "resampling",
    "recurrent",
    "control",
)
# What `**placement` stands for. The dtype is known from the result's.
_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format")
REWRITE = "rewrite that line with other ops, or use torch.compile, which lets PyTorch run it"


@dataclass(frozen=True)
class Number:
    """A Python number that the graph computes, as a tensor of no axes."""

    value: Value


def unsupported(what: str) -> ModelError:
    return ModelError(f"{what} is not supported", remedy=REWRITE)


def _kinds(annotation: Any) -> Iterator[Any]:
    """The classes and literal values that may occur, however deep in lists."""
    if typing.get_origin(annotation) is Literal:
        yield from typing.get_args(annotation)
    elif parts := typing.get_args(annotation):
        for part in parts:
            yield from _kinds(part)
    else:
        yield Sym if isinstance(annotation, ForwardRef) else annotation


@dataclass(frozen=True)
class AtenImporter:
    function: Callable[..., Any]
    is_view: bool = False  # Whether the result shares its first argument's memory, where strides allow.

    def __call__(self, g: ImportContext, args: list[Any], kwargs: dict[str, Any]) -> Any:
        positional, by_keyword = _parameters(self.function)
        if "placement" in by_keyword:
            kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        if len(args) > len(positional) or not kwargs.keys() <= by_keyword.keys():
            raise unsupported(f"a call with {len(args)} arguments and the keywords {sorted(kwargs)}")
        args = [_converted(g, *pair) for pair in zip(args, positional, strict=False)]
        return self.function(g, *args, **{k: _converted(g, x, by_keyword[k]) for k, x in kwargs.items()})


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[list[frozenset[Any]], dict[str, frozenset[Any]]]:
    parameters = list(inspect.signature(function, eval_str=True).parameters.values())[1:]
    kinds = {each.name: frozenset(_kinds(each.annotation)) for each in parameters}
    return [kinds[each.name] for each in parameters if each.kind < each.KEYWORD_ONLY], kinds


def _converted(g: ImportContext, argument: Any, kinds: frozenset[Any]) -> Any:
    if type(argument) is list:
        return [_converted(g, part, kinds) for part in argument]
    if Any in kinds:
        return argument
    if type(argument) is Number and Number not in kinds:
        is_size = Sym in kinds and argument.value.dtype.kind == "i"
        argument = g.dim(argument.value) if is_size else g.array(argument.value).item()
    kind = np.dtype if isinstance(argument, np.dtype) else type(argument)
    is_allowed = (
        kind in kinds
        or (kind in (int, bool) and not kinds.isdisjoint((int, float, bool)))
        or (kind in (int, str) and argument in kinds)
    )
    if not is_allowed:
        raise unsupported(f"the argument {argument!r:.60}")
    return argument


_importers: dict[str, AtenImporter] = {}


def importer(ops: str, *, namespace: str = "aten", view: bool = False) -> Callable[[Function], Function]:
    """`ops` are separated by spaces, each with its overload unless that is the default one."""

    def register(function: Function) -> Function:
        for op in ops.split():
            assert f"{namespace}.{op}" not in _importers, f"{op} has two importers"
            _importers[f"{namespace}.{op}"] = AtenImporter(function, view)
        return function

    return register


def find_importer(op: str) -> AtenImporter | None:
    for family in FAMILIES:
        if op in _importers:
            break
        importlib.import_module(f"tallow.frontends.pytorch.importers.{family}")
    return _importers.get(op)


def all_importers() -> dict[str, AtenImporter]:
    find_importer("")
    return dict(sorted(_importers.items()))


def out_of_place(op: str) -> str | None:
    """The op that returns what the in-place `op` writes, if it has an importer."""
    namespace, name, *overload = op.split(".")
    if name.startswith("__i"):
        name = "__" + name[3:]
    elif name.endswith("_") and not name.endswith("__"):
        name = name[:-1]
    else:
        return None
    plain = ".".join([namespace, name, *overload])
    plain = _OTHER_OVERLOADS.get(plain, plain)
    return plain if find_importer(plain) else None


_OTHER_OVERLOADS = {
    "aten.pow.Scalar": "aten.pow.Tensor_Scalar",
    "aten.pow.Tensor": "aten.pow.Tensor_Tensor",
    "aten.transpose": "aten.transpose.int",
    "aten.floor_divide.Tensor": "aten.floor_divide",
}


def as_view(op: str) -> str | None:
    """The view op that `op` is, if it only changes the shape of its argument in place."""
    name = op.split(".")[1]
    return (
        out_of_place(op)
        if name in ("squeeze_", "unsqueeze_", "transpose_", "t_", "detach_", "swapaxes_", "as_strided_")
        else None
    )
