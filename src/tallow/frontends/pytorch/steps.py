"""ATen nodes as steps for the common stages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tallow.errors import ModelError, TallowError
from tallow.frontends.common.importers import Importer
from tallow.frontends.common.lowering import ImportContext, Inline, OnHost
from tallow.frontends.common.steps import ImportStep, needed_steps, unique_name
from tallow.frontends.pytorch.aten import Meta, Node, Ref, map_refs
from tallow.frontends.pytorch.registry import REWRITE, AtenImporter, Number, find_importer
from tallow.ir.graph import Value
from tallow.ir.sizes import TooIntricate
from tallow.ir.types import FLOAT32, is_half

# Our own ops, and those that see memory, which we lay out differently.
_NOT_FOR_PYTORCH = re.compile(
    r"^(tallow|operator)\.|\.(cond|while_loop)$|as_strided|sym_stride|storage_offset"
)


def importer_for(node: Node, metas: Mapping[str, Meta]) -> AtenImporter | None:
    names = [*node.reads, *filter(None, node.outputs)]
    if node.writes or any(metas[name].dtype.kind == "c" for name in names):
        return None
    return find_importer(node.op)


def steps_of(
    nodes: Iterable[Node], outputs: Iterable[str], metas: Mapping[str, Meta], *, has_torch: bool
) -> list[ImportStep]:
    """Those that `outputs` need, and the checks, which have no results."""
    steps, checks = [], set[str]()
    for node in nodes:
        reads, results = tuple(node.reads), node.outputs or (unique_name("check"),)
        checks.update(() if node.outputs else results)
        attributes = {"node": node, "metas": metas, "has_torch": has_torch}
        steps.append(ImportStep(_IMPORTER, node.origin, 0, reads, results, attributes, reads, {}))
    needed = needed_steps(steps, [*outputs, *checks])
    return [step._replace(outputs=()) if step.outputs[0] in checks else step for step in needed]


def _import(
    g: ImportContext, *inputs: Value, node: Node, metas: Mapping[str, Meta], has_torch: bool
) -> tuple[Value | None, ...] | OnHost | Inline:
    try:
        return _import_natively(g, dict(zip(g.step.inputs, inputs, strict=True)), node, metas)
    except TallowError as error:
        if not has_torch or _NOT_FOR_PYTORCH.search(node.op) or not _is_limitation(error):
            raise
    from tallow.frontends.pytorch.eager import in_pytorch

    return in_pytorch(node, metas)


def _is_limitation(error: TallowError) -> bool:
    return isinstance(error, ModelError) and not isinstance(error, TooIntricate)


def _import_natively(
    g: ImportContext, inputs: dict[str, Value], node: Node, metas: Mapping[str, Meta]
) -> tuple[Value | None, ...] | OnHost | Inline:
    found = importer_for(node, metas)
    if found is None:
        raise ModelError(f"tallow lacks {node.op} for these tensors", remedy=REWRITE)

    def argument(ref: Ref) -> Value | Number:
        return Number(inputs[ref.name]) if metas[ref.name].is_number else inputs[ref.name]

    kwargs = {key: map_refs(value, argument) for key, value in node.kwargs.items()}
    results = found(g, map_refs(node.args, argument), kwargs)
    if isinstance(results, OnHost | Inline):
        return results
    results = results if isinstance(results, list | tuple) else [results]
    pairs = zip(results, node.outputs, strict=False)
    return tuple([_as_declared(g, value, metas[name]) if value and name else None for value, name in pairs])


def _as_declared(g: ImportContext, value: Any, meta: Meta) -> Value:
    """In PyTorch's dtype. A shape that differs from PyTorch's is refused, so that it can't pass unseen."""
    if not meta.shape and value.rank and all(size == 1 for size in value.shape):
        value = g.reshape(value, ())
    # It infers shapes as if no size that varies were ever 0 or 1, so only fixed ones can be compared.
    if value.shape != meta.shape and not g.facts.hints and None not in meta.shape:
        raise ModelError(f"it gives {value.type}, where PyTorch has {list(meta.shape)}", remedy=REWRITE)
    if g.declared_dtype(value) == meta.dtype:
        return value
    is_conversion = g.step.origin.kind in ("to", "_to_copy", "type_as", "copy", "copy_")
    if is_half(meta.dtype) and value.dtype == FLOAT32 and not is_conversion:
        return g.narrow(value, meta.dtype)
    return g.convert(value, meta.dtype)


_IMPORTER = Importer(_import, takes_containers=True, remedy=REWRITE)
