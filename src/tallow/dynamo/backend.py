"""Runs the graphs that Dynamo captures."""

from __future__ import annotations

import contextlib
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy.lib.array_utils import byte_bounds
from torch.utils import _pytree as pytree

from tallow.driver import registry, trace
from tallow.driver.device import Device, PlanOptions
from tallow.dynamo import openmp
from tallow.dynamo.boundary import Boundary, feeds_of
from tallow.dynamo.weights import Watch, can_watch
from tallow.errors import InputError, ModelError
from tallow.frontends.pytorch.fx import Unreadable, traced
from tallow.frontends.pytorch.program import AtenProgram
from tallow.frontends.pytorch.tensors import as_array
from tallow.runtime.function import Function
from tallow.runtime.planned import plan_options
from tallow.support import settings

OPTIONS = ("device", "threads", "winograd", "precision")
_MAX_WASTED_PLANS = 2  # In a row, each used once. Weights that change so often become plain inputs.
_FIRST_PATIENCE = 64  # Calls after which they are tried as constants again. It grows each time.
_NEEDS_GRADIENTS = "it needs gradients; call it under torch.no_grad() or torch.inference_mode()"
_warned: set[str] = set()


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `tallow.load`. `mode` chooses among Inductor's settings, and is ignored."""
    chosen = dict(options or {})
    if unknown := sorted(set(chosen) - set(OPTIONS)):
        raise InputError(f"{unknown[0]!r} is not an option", remedy=f"use {', '.join(OPTIONS)}")
    device, follows_torch = registry.device(chosen.pop("device", None)), chosen.get("threads") is None
    planning = plan_options(**chosen)
    tensors = _fake_tensors(module.graph.nodes)
    given = set(map(id, _fake_tensors(module.graph.find_nodes(op="placeholder"))))
    may_record = torch.is_grad_enabled() or any(_gradient_switches(module))
    if may_record and any(x.grad_fn is not None and (id(x) not in given or x._version) for x in tensors):
        return _in_pytorch(module, _NEEDS_GRADIENTS)
    if elsewhere := {str(x.device) for x in tensors if x.device.type != "cpu"}:
        return _in_pytorch(module, f"it has tensors on {min(elsewhere)}; keep them on the CPU")
    try:
        with trace.span("load", "trace"):
            boundary = _read(module)
    except ModelError as error:
        return _in_pytorch(module, str(error))
    placeholders = module.graph.find_nodes(op="placeholder")
    weights = [
        at
        for at, (node, x) in enumerate(zip(placeholders, example_inputs, strict=True))
        if _is_weight(node, x) and at not in boundary.written
    ]
    return CompiledGraph(module, boundary, weights, device, planning, follows_torch=follows_torch)


def _fake_tensors(nodes: Iterable[torch.fx.Node]) -> list[torch.Tensor]:
    fakes = pytree.tree_leaves([node.meta.get("example_value") for node in nodes])
    return [x for x in fakes if isinstance(x, torch.Tensor)]


def _gradient_switches(module: torch.fx.GraphModule) -> list[Any]:
    return [
        node.args[0]
        for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    ]


def _is_weight(node: torch.fx.Node, x: Any) -> bool:
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(x, torch.Tensor) and bool(is_static or isinstance(x, torch.nn.Parameter))


def _warn(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"tallow leaves a compiled graph to PyTorch: {reason}", stacklevel=2)


def _in_pytorch(module: torch.fx.GraphModule, reason: str) -> Callable[..., Any]:
    _warn(reason)
    forward: Callable[..., Any] = module.forward
    return forward


def _read(module: torch.fx.GraphModule) -> Boundary:
    """Before dispatch, attention and `interpolate` are still whole. After it, `vmap` is gone."""
    fakes = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]

    def run(*arguments: Any) -> Any:
        with torch.fx.traceback.preserve_node_meta():
            return torch.fx.Interpreter(module).run(*arguments)

    def boundary(*, pre_dispatch: bool) -> Boundary:
        try:
            graph = traced(run, fakes, pre_dispatch=pre_dispatch)
        except Exception as error:
            reason = next(iter(str(error).splitlines()), "")
            raise Unreadable(f"PyTorch can't trace it: {type(error).__name__}: {reason}") from error
        return Boundary(graph)

    with contextlib.suppress(Unreadable):
        return boundary(pre_dispatch=True)
    return boundary(pre_dispatch=False)


class _Plan:
    """The graph with one set of weights folded in."""

    def __init__(
        self, boundary: Boundary, weights: dict[int, torch.Tensor], device: Device, options: PlanOptions
    ):
        self.watch = Watch(list(weights.values()))
        model, self.feeds = boundary.model(weights)
        program = AtenProgram(model)
        self.function = Function(program, device, options, [info.name for info in program.outputs])
        self.calls, self.seconds = 0, float("inf")
        self.finalizers: list[weakref.finalize] = []
        self._has_threads = options.threads > 1

    def run(self, arguments: Sequence[Any]) -> dict[str, Any]:
        self.calls, began = self.calls + 1, time.perf_counter()
        if self._has_threads and self.seconds > openmp.MIN_SECONDS:
            openmp.dismiss_workers()
        arrays = self.function.run(feeds_of(self.feeds, arguments))
        self.seconds = time.perf_counter() - began
        return arrays


class CompiledGraph:
    """Dynamo passes parameters as arguments, and may use one graph for many modules of a class."""

    def __init__(
        self, module: torch.fx.GraphModule, boundary: Boundary, weights: list[int], device: Device,
        options: PlanOptions, *, follows_torch: bool,
    ) -> None:  # fmt: skip
        self._module, self._boundary, self._weights = module, boundary, weights
        self._device, self._options, self._follows_torch = device, options, follows_torch
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._all_weights, self._wasted, self._patience = weights, 0, _FIRST_PATIENCE
        self._is_refused = False
        self._leaves_gradients = next(reversed(_gradient_switches(module)), None)

    def __call__(self, *arguments: Any) -> Any:
        if self._is_refused or (self._boundary.written and self._writes_overlap(arguments)):
            return self._module(*arguments)
        try:
            plan = self._plan_for(arguments)
            arrays = plan.run(arguments)
        except (InputError, ModelError) as error:
            reason = str(error)
        else:
            return self._returned(arguments, arrays)
        results = self._module(*arguments)  # Nothing has been changed, so PyTorch can raise its own error.
        self._is_refused = True
        _warn(reason)
        return results

    def _returned(self, arguments: Sequence[Any], arrays: dict[str, Any]) -> list[Any]:
        had_gradients = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            return self._boundary.returned(arguments, arrays)
        finally:
            torch._C._set_grad_enabled(
                had_gradients if self._leaves_gradients is None else self._leaves_gradients
            )

    def _writes_overlap(self, arguments: Sequence[Any]) -> bool:
        """The graph takes its arguments to be separate tensors."""
        written, skipped = set(self._boundary.written), set(self._weights)
        spans = sorted(
            (*byte_bounds(as_array(x)), at in written)
            for at, x in enumerate(arguments)
            if at not in skipped and isinstance(x, torch.Tensor) and x.numel()
        )
        end = written_end = 0
        for start, stop, is_written in spans:
            if start < (end if is_written else written_end):
                return True
            end, written_end = max(end, stop), max(written_end, stop * is_written)
        return False

    def _plan_for(self, arguments: Sequence[Any]) -> _Plan:
        positions = self._weights
        weights = [arguments[at] for at in positions]
        key = (torch.get_num_threads() if self._follows_torch else self._options.threads, *map(id, weights))
        plan = self._plans.get(key)
        if plan is not None:
            changed = plan.watch.changed(weights)
            if changed:
                self._drop(key, changed)
            elif plan.calls == self._patience and positions != self._all_weights:
                self._weights, self._patience = self._all_weights, 4 * self._patience
            else:
                return plan
        elif not all(map(can_watch, weights)):
            self._weights = self._all_weights = [at for at in positions if can_watch(arguments[at])]
        if self._weights is not positions:
            self._plans = {}
            return self._plan_for(arguments)
        options = self._options._replace(threads=settings.thread_count(key[0]))
        plan = self._plans[key] = _Plan(
            self._boundary, dict(zip(positions, weights, strict=True)), self._device, options
        )
        for index, x in enumerate(weights):
            plan.finalizers.append(weakref.finalize(x, _forget, weakref.ref(self), key, index))
        return plan

    def _drop(self, key: tuple[int, ...], changed: set[int]) -> None:
        plan = self._plans.pop(key, None)
        if plan is None:
            return
        for finalizer in plan.finalizers:
            finalizer.detach()
        self._wasted = self._wasted + 1 if plan.calls == 1 else 0
        if self._wasted >= _MAX_WASTED_PLANS and len(key) == 1 + len(self._weights):
            self._weights = [at for index, at in enumerate(self._weights) if index not in changed]


def _forget(graph: weakref.ref[CompiledGraph], key: tuple[int, ...], index: int) -> None:
    if owner := graph():
        owner._drop(key, {index})
