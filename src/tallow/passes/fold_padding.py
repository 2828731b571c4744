"""Moves a Pad with zeros into the convolution that reads it."""

from __future__ import annotations

import dataclasses

from tallow.ir.graph import Graph
from tallow.ops.movement import Pad
from tallow.ops.windows import Conv
from tallow.passes.rewriting import decline, rewrite


def fold_padding(graph: Graph) -> None:
    for node in graph.nodes:
        conv = node.op
        if not isinstance(conv, Conv) or (padder := node.inputs[0].node) is None:
            continue
        pad = padder.op
        if not isinstance(pad, Pad):
            continue
        x, fill = padder.inputs
        if not fill.is_constant or fill.data.any():
            decline(node, "the Pad before it stays a copy: it does not pad with a constant zero")
        elif any(amount != 0 for amount in pad.before[:2] + pad.after[:2]):
            decline(node, "the Pad before it stays a copy: it pads the batch or the channels")
        else:
            before = tuple(a + b for a, b in zip(conv.before, pad.before[2:], strict=True))
            after = tuple(a + b for a, b in zip(conv.after, pad.after[2:], strict=True))
            rewrite(
                node, dataclasses.replace(conv, before=before, after=after), [x, node.inputs[1]], [padder]
            )
