"""Reads a live FX graph of ATen ops. Ops without an importer go through PyTorch's decompositions."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tallow.errors import ModelError, Origin
from tallow.frontends.common.steps import unique_name
from tallow.frontends.pytorch.aten import (
    AtenGraph,
    Meta,
    Node,
    Ref,
    TorchName,
    inlined,
    memory_order,
    origin_of,
)
from tallow.frontends.pytorch.eager import flattened
from tallow.frontends.pytorch.registry import as_view, find_importer, out_of_place
from tallow.frontends.pytorch.steps import importer_for
from tallow.frontends.pytorch.tensors import as_array, numpy_dtype
from tallow.ir.types import BOOL, FLOAT64, INT64

_ROOT = re.compile(r"^[LG]\[[^]]*\]")
_NUMBERS = (((bool, torch.SymBool), BOOL), ((int, torch.SymInt), INT64), ((float, torch.SymFloat), FLOAT64))
_CONTEXTS = (torch._C._set_grad_enabled, torch.amp._enter_autocast, torch.amp._exit_autocast)
# Their schemas don't say that they update their running statistics, which are followed by a flag.
_UPDATE_STATISTICS = ("aten.batch_norm", "aten.native_batch_norm", "aten.instance_norm")
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# PyTorch runs these, on subgraphs that stay as they are.
_OPAQUE = ("associative_scan", "scan", "map_impl", "flex_attention")
_INLINED = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "invoke_subgraph")


class Unreadable(ModelError):
    """The graph holds something other than dense tensors, numbers and ops on them."""


def traced(function: Callable[..., Any], fakes: Sequence[Any], **options: Any) -> torch.fx.GraphModule:
    """The ATen ops that `function` runs on fake tensors and symbolic numbers."""
    mode = next((x.fake_mode for x in fakes if isinstance(x, FakeTensor)), None)
    with mode or torch._guards.detect_fake_mode() or contextlib.nullcontext(), enable_python_dispatcher():
        with torch.no_grad():
            graph: torch.fx.GraphModule = make_fx(function, **options)(*fakes)
    return graph


def _hint(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.hint


def meta_of(value: Any) -> Meta:
    if isinstance(value, torch.Tensor):
        is_plain = type(value) in (FakeTensor, torch.Tensor, torch.nn.Parameter) and not value.is_nested
        if not is_plain or value.layout != torch.strided or value.is_quantized:
            raise TypeError(f"a {type(value).__name__} of layout {value.layout}")
        sizes: list[Any] = list(map(_hint, value.shape))
        strides: list[Any] = list(map(_hint, value.stride()))
        is_known = None not in sizes + strides and _hint(value.storage_offset()) == 0
        shape = tuple([size if isinstance(size, int) else size.node.maybe_as_int() for size in value.shape])
        return Meta(numpy_dtype(value.dtype), shape, memory_order(sizes, strides) if is_known else None)
    for kinds, dtype in _NUMBERS:
        if isinstance(value, kinds):
            return Meta(dtype, is_number=True)
    raise TypeError(f"a {type(value).__name__}")


def _name_of(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removesuffix(".default")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    name = getattr(target, "__name__", "?")
    is_scalar = target is round or any(
        getattr(module, name, None) is target for module in (operator, math, torch)
    )
    return f"operator.{name.removeprefix('_')}" if is_scalar else f"python.{name}"


def _origin(node: torch.fx.Node, op: str, root: str) -> Origin:
    # Dynamo writes a path as the expression that reaches the module.
    stack = node.meta.get("nn_module_stack")
    parts = re.findall(r"\w+", _ROOT.sub("", next(reversed(stack.values()))[0])) if stack else []
    path = ".".join(part for part in parts if part not in ("_modules", "__dict__"))
    path = path.removeprefix(root).removeprefix(".") if root else path
    return origin_of(op, path, node.meta.get("stack_trace") or "")


@functools.cache
def _decompositions() -> dict[Any, Any]:
    from torch._decomp import core_aten_decompositions, decomposition_table

    table = {**core_aten_decompositions()}
    return {op: table[op] for op in table if op in decomposition_table and not find_importer(_name_of(op))}


class FxReader:
    def __init__(self, root: str = "") -> None:
        """`root` is left off the front of modules' paths."""
        self.metas: dict[str, Meta] = {}
        self.weights: dict[str, np.ndarray] = {}
        self._root = root

    def read(self, module: torch.fx.GraphModule, origin: Origin | None = None) -> AtenGraph:
        """With an `origin` it is a decomposition, which all its nodes come from."""
        graph, values = AtenGraph([], [], []), {}  # type: AtenGraph, dict[torch.fx.Node, Any]
        for node in module.graph.nodes:
            op = _name_of(node.target) if node.op == "call_function" else node.op
            where = origin or _origin(node, op, self._root)
            try:
                if node.op == "placeholder":
                    values[node] = self._new(node.name, node.meta["val"])
                    graph.inputs.append(values[node].name)
                elif node.op == "get_attr":
                    values[node] = self._attribute(operator.attrgetter(str(node.target))(module), node.name)
                elif node.op == "output":
                    graph.outputs = flattened(self._argument(node.args[0], values))
                elif node.target is operator.getitem:
                    values[node] = values[node.args[0]][node.args[1]]  # type: ignore[index]
                elif node.target not in _CONTEXTS:
                    values[node] = self._call(node, op, values, where, graph.nodes, is_final=bool(origin))
            except (TypeError, KeyError, NotImplementedError) as error:
                remedy = "use dense tensors and PyTorch's ordinary ops there"
                raise Unreadable(f"tallow can't take {error}", remedy=remedy, origin=where) from error
        return graph

    def _new(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._new(name, part) for part in value]
        if value is None:
            return None
        self.metas[name := unique_name(name)] = meta_of(value)
        return Ref(name)

    def _attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.fx.GraphModule):
            return value
        if isinstance(value, FakeTensor):
            value = value.constant if value.constant is not None else "a constant without data"
        ref = self._new(name, value)
        self.weights[ref.name] = as_array(value)
        return ref

    def _argument(self, given: Any, values: dict[torch.fx.Node, Any]) -> Any:
        if isinstance(given, torch.fx.Node):
            found = values[given]
            return self.read(found) if isinstance(found, torch.fx.GraphModule) else found
        if isinstance(given, list | tuple):
            return [self._argument(part, values) for part in given]
        if isinstance(given, torch.dtype):
            return numpy_dtype(given)
        if isinstance(given, torch.layout | torch.memory_format):
            return TorchName(str(given).removeprefix("torch."))
        if isinstance(given, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise TypeError(f"the size {given}, which the graph does not compute")
        return "cpu" if isinstance(given, torch.device) else given

    def _call(
        self, fx: torch.fx.Node, op: str, values: dict[torch.fx.Node, Any], origin: Origin, nodes: list[Node],
        *, is_final: bool,
    ) -> Any:  # fmt: skip
        """Adds the node, or its decomposition, to `nodes`, and returns its results."""
        if is_opaque := op.removeprefix("higher_order.") in _OPAQUE:
            values = {
                each: functools.partial(x) if isinstance(x := values[each], torch.fx.GraphModule) else x
                for each in fx.all_input_nodes
            }
        args, kwargs = (
            self._argument(fx.args, values),
            {k: self._argument(x, values) for k, x in fx.kwargs.items()},
        )
        schema, value = getattr(fx.target, "_schema", None), fx.meta.get("val")
        if schema is None:
            if not is_opaque and not find_importer(op) and op.partition(".")[2] not in _INLINED:
                raise TypeError(op.partition(".")[2])
            results = self._new(fx.name, value)
            nodes.append(Node(op, args, kwargs, _names(results), origin))
            return results
        positional = [each for each in schema.arguments if not each.kwarg_only]
        while not kwargs.keys().isdisjoint(each.name for each in positional[len(args) :]):
            missing = positional[len(args)]
            args.append(kwargs.pop(missing.name, missing.default_value))
        if view := as_view(op):
            op, written = view, []
        elif torch.Tag.inplace_view in fx.target.tags or op == "aten.set_":  # type: ignore[union-attr]
            raise TypeError(f"{op}, which changes a tensor's shape in place")
        else:
            written = _written(schema, op, args, kwargs)
        if written and schema.returns and all(each.alias_info for each in schema.returns):
            nodes.append(Node(op, args, kwargs, (), origin, writes=_names(written)))
            return written[0] if len(schema.returns) == 1 else written
        results = self._new(fx.name, value)
        is_view = bool(view) or (not written and (_shares_memory(fx) or _is_idle_dropout(op, args)))
        node = Node(op, args, kwargs, _names(results), origin, is_view, _names(written))
        is_lacking = node.outputs and not node.writes and importer_for(node, self.metas) is None
        if is_lacking and not is_final and (parts := self._decomposed(fx, values, origin)):
            nodes += parts[0]
            return parts[1] if isinstance(results, list) else parts[1][0]
        nodes.append(node)
        return results

    def _decomposed(
        self, fx: torch.fx.Node, values: dict[torch.fx.Node, Any], origin: Origin
    ) -> tuple[list[Node], list[Any]] | None:
        """None unless every op that it leads to has an importer."""
        target: Any = fx.target
        inputs = fx.all_input_nodes

        def function(*fakes: Any) -> Any:
            args, kwargs = torch.fx.map_arg((fx.args, fx.kwargs), dict(zip(inputs, fakes, strict=True)).get)
            return target(*args, **kwargs)

        try:
            with _recording_guards(fakes := [each.meta["val"] for each in inputs]):
                module = traced(function, fakes, decomposition_table=_decompositions())
            graph = self.read(module, origin)
        except Exception:  # Decompositions raise what they like for cases that they don't cover.
            return None
        if not all(importer_for(n, self.metas) or (n.writes and out_of_place(n.op)) for n in graph.nodes):
            return None
        return inlined(graph, [values[each] for each in inputs])


@contextlib.contextmanager
def _recording_guards(fakes: Sequence[Any]) -> Iterator[None]:
    """After an export PyTorch drops new assumptions about sizes, so a decomposition must make none."""
    sizes = next(
        (x.fake_mode.shape_env for x in pytree.tree_leaves(fakes) if isinstance(x, FakeTensor)), None
    )
    if sizes is None or torch._guards.TracingContext.try_get():
        yield
        return
    before, was_frozen, sizes.frozen = len(sizes.guards), sizes.frozen, False
    try:
        yield
    finally:
        sizes.frozen = was_frozen
    if len(sizes.guards) > before:
        raise Unreadable("the decomposition only holds for some sizes")


def _names(results: Any) -> tuple[str, ...]:
    return () if results is None else tuple([ref.name if ref else "" for ref in flattened(results)])


def _written(schema: Any, op: str, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    if op in _UPDATE_STATISTICS:
        return [each for each in args[3:5] if each] if args[5] else []
    given = dict(zip([each.name for each in schema.arguments], args, strict=False)) | kwargs
    written = [
        given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    return [each for each in flattened(written) if each]


def _is_idle_dropout(op: str, args: list[Any]) -> bool:
    """It returns its argument, but its fake result is a copy."""
    return op.removeprefix("aten.") in _DROPOUTS and (not args[2] or args[1] == 0)


def _shares_memory(node: torch.fx.Node) -> bool:
    source = node.args[0].meta.get("val") if node.args and isinstance(node.args[0], torch.fx.Node) else None
    result = next(iter(flattened(node.meta.get("val"))), None)
    if not isinstance(source, torch.Tensor) or not isinstance(result, torch.Tensor):
        return False
    return bool(source.untyped_storage()._cdata == result.untyped_storage()._cdata)
