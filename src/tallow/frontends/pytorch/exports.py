"""What `torch.export` made, whether it is still in memory or was saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tallow.frontends.pytorch.aten import AtenModel, Meta, Node, Ref
from tallow.frontends.pytorch.mutation import Functional
from tallow.frontends.pytorch.size_conditions import Input, parse, show, size_checks
from tallow.ir.program import TensorInfo


class Export(NamedTuple):
    nodes: list[Node]
    metas: dict[str, Meta]
    weights: dict[str, np.ndarray]
    inputs: Mapping[str, Input]  # These and the outputs are by the names that users know.
    outputs: Mapping[str, Ref]
    ranges: Mapping[str, tuple[int | None, int | None]]
    guards: Sequence[str]


def functional_model(export: Export) -> tuple[AtenModel, list[str]]:
    """Also the weights that it would change in place. Changes to its inputs stay inside it."""
    metas = export.metas
    functional = Functional([*size_checks(export.inputs, export.ranges, export.guards), *export.nodes], metas)
    inputs = {}
    for label, (name, sizes, is_number) in export.inputs.items():
        shape = () if is_number else tuple([show(parse(n)) if isinstance(n, str) else n for n in sizes])
        inputs[name] = TensorInfo(label, metas[name].dtype, shape)
    outputs = []
    for label, ref in export.outputs.items():
        while label in export.inputs:
            label = f"output_{label}"
        name = functional.read(ref).name
        outputs.append((name, TensorInfo(label, metas[name].dtype, metas[name].shape)))
    read = {name for node in functional.nodes for name in node.reads} | {name for name, _ in outputs}
    weights = {name: array for name, array in export.weights.items() if name in read}
    written = [name.partition("\N{SECTION SIGN}")[0] for name in export.weights if functional.versions[name]]
    return AtenModel(functional.nodes, metas, inputs, outputs, weights), written
