"""Has PyTorch run a node."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tallow.errors import InputError
from tallow.frontends.common.lowering import OnHost
from tallow.frontends.pytorch.aten import Meta, Node, Ref, TorchName
from tallow.frontends.pytorch.tensors import as_array, as_tensor, torch_dtype


@functools.cache
def overload_named(op: str) -> Any:
    namespace, name, *overload = op.split(".")
    found = getattr(getattr(torch.ops, namespace), name)
    return found if namespace == "higher_order" else getattr(found, overload[0] if overload else "default")


def _argument(given: Any, values: Mapping[str, Any]) -> Any:
    kind = type(given)
    if kind is Ref:
        return values[given.name]
    if kind is list:
        return [_argument(part, values) for part in given]
    if kind is TorchName:
        return getattr(torch, given.name)
    return torch_dtype(given) if isinstance(given, np.dtype) else given


def flattened(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in flattened(part)]
    return [result]


def call(node: Node, values: Mapping[str, Any]) -> list[Any]:
    """The node's results on tensors and numbers."""
    kwargs = {key: _argument(value, values) for key, value in node.kwargs.items()}
    return flattened(overload_named(node.op)(*_argument(node.args, values), **kwargs))


def in_pytorch(node: Node, metas: Mapping[str, Meta]) -> OnHost:
    reads, count = node.reads, len(node.outputs) - len(node.writes)

    def given(name: str, array: np.ndarray) -> Any:
        if metas[name].is_number:
            return array.item()
        x = as_tensor(array).to(torch_dtype(metas[name].dtype), copy=name in node.writes)
        return x.contiguous()

    def run(*arrays: np.ndarray) -> tuple[np.ndarray | None, ...]:
        values = {name: given(name, array) for name, array in zip(reads, arrays, strict=True)}
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                results = call(node, values)[:count] + [values[name] for name in node.writes]
        except RuntimeError as error:
            raise InputError(f"PyTorch can't run it: {error}", remedy="check its inputs") from error
        return tuple(
            [
                as_array(torch.as_tensor(y, dtype=torch_dtype(metas[name].dtype))) if name else None
                for y, name in zip(results, node.outputs, strict=True)
            ]
        )

    return OnHost(run, [metas[name].shape if name else None for name in node.outputs])
