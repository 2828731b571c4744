"""PyTorch's ATen graphs to programs. Only `fx`, `eager` and `tensors` import torch.

The rest is loaded on first use, since ONNX models and saved plans need none of it.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from tallow.frontends.onnx.files import ModelSource
from tallow.frontends.onnx.metadata import Description

if TYPE_CHECKING:
    from tallow.frontends.pytorch.program import AtenProgram


def is_archive(source: ModelSource) -> bool:
    """Whether it is meant to be what `torch.export.save` writes."""
    data = source.data
    if data[:4] != b"PK\3\4":
        return False
    return b"/archive_format" in bytes(data[-65536:]) or source.label.endswith(".pt2'")


def open_program(source: ModelSource) -> AtenProgram:
    """All that can't be imported is refused at once."""
    from tallow.frontends.pytorch.archive import read_archive
    from tallow.frontends.pytorch.program import AtenProgram

    return AtenProgram(*read_archive(source.data, source.label))


def describe(source: ModelSource) -> Description:
    from tallow.frontends.pytorch.archive import read_archive
    from tallow.frontends.pytorch.aten import walk
    from tallow.frontends.pytorch.program import lacking

    model, metadata = read_archive(source.data, source.label)
    counts = Counter(node.op for node in walk(model.nodes) if not node.op.startswith("tallow."))
    unsupported: dict[str, list[str]] = {}
    for node in lacking(model):
        unsupported.setdefault(node.op, []).append(str(node.origin))
    return Description(
        metadata=metadata,
        inputs=list(model.inputs.values()),
        overridable=[],
        outputs=[info for _, info in model.outputs],
        opsets=metadata.opsets,
        node_count=counts.total(),
        op_counts=dict(counts.most_common()),
        parameter_count=sum(array.size for array in model.weights.values()),
        parameter_bytes=sum(array.nbytes for array in model.weights.values()),
        unsupported=unsupported,
    )
