"""What a model says about itself, and what it holds."""

from __future__ import annotations

from typing import NamedTuple

from tallow.ir.program import TensorInfo


class Metadata(NamedTuple):
    producer: str
    producer_version: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    ir_version: int
    opsets: dict[str, int]  # By domain; ONNX's own is "".
    custom: dict[str, str]


class Description(NamedTuple):
    metadata: Metadata
    inputs: list[TensorInfo]
    overridable: list[TensorInfo]
    outputs: list[TensorInfo]
    opsets: dict[str, int]
    node_count: int  # With subgraphs, and with local functions expanded.
    op_counts: dict[str, int]  # The most frequent first.
    parameter_count: int
    parameter_bytes: int
    # Node names under what is refused: an op's name, followed by the reason if the op itself is known.
    unsupported: dict[str, list[str]]
