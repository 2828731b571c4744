"""Exports a module for `from_torch`, and reads the result."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from tallow.driver import pool, snapshots
from tallow.errors import ModelError, Origin
from tallow.formats.mapped_files import Malformed
from tallow.frontends.pytorch.aten import AtenModel, is_users_file
from tallow.frontends.pytorch.exports import Export, functional_model
from tallow.frontends.pytorch.fx import FxReader, Unreadable
from tallow.frontends.pytorch.size_conditions import Input
from tallow.frontends.pytorch.tensors import as_array

Tensors = dict[str, Any]
MAX_SIZE_PARTS = 48  # PyTorch takes minutes to reason about larger expressions.
_BRANCHES = "it goes by a tensor's contents: use torch.cond or torch.where there, or else torch.compile"
_CHECK = "check that the module runs on the example inputs; the error's cause has PyTorch's report"


def copies(tensors: Tensors) -> tuple[Any, ...]:
    """A module may change its arguments."""
    return tuple(x.clone() for x in tensors.values())


def failure(module: Any, error: Exception) -> ModelError:
    """It names the innermost submodule and line of the user's that the error came through."""
    paths, origin = {id(part): path for path, part in module.named_modules()}, None
    path, kind = "", type(module).__name__
    for frame, line in traceback.walk_tb(error.__traceback__):
        if id(owner := frame.f_locals.get("self")) in paths:
            path, kind = paths[id(owner)], type(owner).__name__
        if is_users_file(frame.f_code.co_filename):
            origin = Origin(path, kind, frame.f_code.co_filename, line)
    reason = next(iter(str(error).strip().splitlines()), "")
    cause = f"PyTorch can't export {type(module).__name__}: {type(error).__name__}: {reason}"
    return ModelError(
        cause, remedy=_BRANCHES if "DataDependent" in type(error).__name__ else _CHECK, origin=origin
    )


@contextlib.contextmanager
def _open_recurrences(module: Any) -> Iterator[None]:
    """Left to itself, PyTorch unrolls an LSTM or a GRU to infer its sizes, which fixes its length."""
    with contextlib.ExitStack() as stack:
        if any(isinstance(part, torch.nn.LSTM | torch.nn.GRU) for part in module.modules()):
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


def export(wrapper: Any, examples: Tensors, shapes: Sequence[Any] | None) -> torch.export.ExportedProgram:
    try:
        with warnings.catch_warnings(), _open_recurrences(wrapper):
            warnings.simplefilter("ignore")  # They speak of the wrapper and of PyTorch's own insides.
            dynamic_shapes = (tuple(shapes),) if shapes else None
            return torch.export.export(wrapper, copies(examples), dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise failure(wrapper.module, error) from error


@contextlib.contextmanager
def simple_sizes_only() -> Iterator[None]:
    """Stops an export whose size expressions keep growing, as they do where images are padded to windows."""

    def check(module: Any, arguments: Any) -> None:
        sizes = [size for x in arguments if isinstance(x, torch.Tensor) for size in x.shape]
        if any(isinstance(n, torch.SymInt) and _has_more_parts(n.node.expr, MAX_SIZE_PARTS) for n in sizes):
            raise OverflowError("its sizes depend on the inputs' in too intricate a way")

    with torch.nn.modules.module.register_module_forward_pre_hook(check):
        yield


def _has_more_parts(expression: Any, limit: int) -> bool:
    parts = [expression]
    for part in parts:
        parts += part.args
        if len(parts) > limit:
            return True
    return False


def _placeholders(program: torch.export.ExportedProgram) -> list[tuple[Any, Any]]:
    """Each one's fake tensor, and its real one unless it is the user's input."""
    stored = {**program.constants, **program.state_dict}
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [
        (node.meta["val"], None if spec.kind == InputKind.USER_INPUT else stored[str(spec.target)])
        for node, spec in pairs
    ]


def input_sizes(program: torch.export.ExportedProgram) -> list[list[int | str]]:
    fakes = [fake for fake, real in _placeholders(program) if real is None]
    return [[int(str(size)) if str(size).isdigit() else str(size) for size in x.shape] for x in fakes]


def run_graph(program: torch.export.ExportedProgram, inputs: Tensors) -> Sequence[Any]:
    """Without the checks of sizes."""
    given = iter(copies(inputs))
    results: Sequence[Any] = program.graph_module(
        *(next(given) if x is None else x for _, x in _placeholders(program))
    )
    return results


def read(
    program: torch.export.ExportedProgram,
    inputs: Sequence[str],
    outputs: Sequence[str],
    least: Mapping[str, int],
) -> tuple[AtenModel, list[str]]:
    """As `functional_model`. `least` are the smallest values of some symbols."""
    try:
        graph = (reader := FxReader("module")).read(program.graph_module)
    except Unreadable:  # Decomposing does away with `vmap` and the like.
        program = program.run_decompositions({})
        graph = (reader := FxReader("module")).read(program.graph_module)
    reals = dict(zip(graph.inputs, [real for _, real in _placeholders(program)], strict=True))
    weights = reader.weights | {name: as_array(x.cpu()) for name, x in reals.items() if x is not None}
    fed = zip(inputs, [name for name, x in reals.items() if x is None], input_sizes(program), strict=True)
    specs = program.graph_signature.output_specs
    results = [y for y, spec in zip(graph.outputs, specs, strict=True) if spec.kind == OutputKind.USER_OUTPUT]
    ranges = {
        str(symbol): (_bound(each.lower, 3) or least.get(str(symbol)), _bound(each.upper, 0))
        for symbol, each in program.range_constraints.items()
    }
    guards = list(program._guards_code)
    for position, label in enumerate(inputs):
        guards = [text.replace(f"L['inputs'][{position}]", f"L[{label!r}]") for text in guards]
    given = {label: Input(name, sizes) for label, name, sizes in fed}
    try:
        model, written = functional_model(
            Export(
                graph.nodes,
                reader.metas,
                weights,
                given,
                dict(zip(outputs, results, strict=True)),
                ranges,
                guards,
            )
        )
    except Malformed as error:
        raise ModelError(
            f"the export can't be read: {error}", remedy="fix some sizes with dynamic_shapes"
        ) from None
    model.weights, model.has_torch = _snapshot(model.weights), True
    return model, written + [str(spec.target) for spec in specs if spec.kind == OutputKind.BUFFER_MUTATION]


def _bound(number: Any, lowest: int) -> int | None:
    return int(number) if number.is_Integer and number >= lowest else None


def _snapshot(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Copies that the module can't change, and that take no memory once packed. Tied ones stay tied."""
    parts: list[np.ndarray] = []
    offsets: dict[Any, int] = {}
    keys, end = {name: (pool.address_of(x), x.dtype, x.shape, x.strides) for name, x in weights.items()}, 0
    for name, array in weights.items():
        if keys[name] not in offsets:
            parts += [pool.as_bytes(array), np.zeros(-array.nbytes % pool.ALIGNMENT, pool.BYTE)]
            offsets[keys[name]], end = end, end + array.nbytes + len(parts[-1])
    data = snapshots.of_parts(parts)
    return {
        name: np.frombuffer(data, x.dtype, x.size, offsets[keys[name]]).reshape(x.shape)
        for name, x in weights.items()
    }
