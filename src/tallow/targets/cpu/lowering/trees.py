"""Tree ensembles."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tallow.ir import sizes
from tallow.ops.builder import constant
from tallow.ops.trees import Forest, Leaves, TreeEnsemble
from tallow.targets.cpu.kernels.trees import (
    LINK_BYTES,
    WALKS,
    WalkTrees,
    entry_dtype,
    node_dtype,
    ordered_keys,
)
from tallow.targets.cpu.lowering import splits
from tallow.targets.cpu.lowering.context import Context, NoKernel, Task
from tallow.targets.cpu.lowering.epilogues import dense_result
from tallow.targets.shared.layout import constant_view
from tallow.targets.shared.lowering import dense

# A block of rows goes through one tree after another, so its keys should stay in cache beside a tree.
BLOCK_BYTES = 128 << 10
MAX_BLOCK_ROWS = 1024
STEP_CYCLES = 3


class _Tables(NamedTuple):
    """Under the names of the kernel's parameters."""

    nodes: np.ndarray
    entries: np.ndarray
    roots: np.ndarray
    columns: np.ndarray
    base: np.ndarray


def _without_zeros(leaves: Leaves) -> Leaves:
    """Most leaves of a classifier's forest hold one class. Dropping few would only make loops uneven."""
    kept = leaves.weights != 0
    bounds = np.concatenate([[0], kept.cumsum()])[leaves.bounds]
    if np.diff(bounds).max() > 1 and 3 * bounds[-1] > len(kept):
        return leaves
    return Leaves(bounds, leaves.targets[kept], leaves.weights[kept])


def _tables(forest: Forest, leaves: Leaves, *, single: bool) -> _Tables:
    features, thresholds, children, nan_goes_second = forest.splits
    counts, layout = np.diff(leaves.bounds), node_dtype(thresholds.dtype)
    scale = layout.itemsize // LINK_BYTES
    nodes = np.zeros(len(counts) + len(features), layout)
    if len(nodes) * scale >= 2**31 or len(leaves.weights) >= 2**31:
        raise NoKernel("its trees have too many nodes for 32-bit links")
    ends, inner = nodes[: len(counts)][::-1], nodes[len(counts) :]
    columns, inner["column"] = np.unique(2 * features + nan_goes_second, return_inverse=True)
    inner["links"], inner["key"] = children * scale, ordered_keys(thresholds)
    ends["links"] = ~np.arange(len(counts))[:, None] * scale
    entries = np.zeros(0 if single else len(leaves.weights), entry_dtype(thresholds.dtype))
    if single:
        ends["key"][counts == 1] = leaves.weights.view(layout["key"])
        ends["column"][counts == 1] = leaves.targets
    else:
        ends["key"], ends["column"] = leaves.bounds[:-1], counts
        entries["weight"], entries["target"] = leaves.weights, leaves.targets
    roots = (forest.roots * scale).astype(np.int32)
    return _Tables(
        nodes.view(np.uint8), entries.view(np.uint8), roots, columns.astype(np.uint32), forest.base
    )


def _block_rows(rows: int, row_bytes: int, row_cycles: int, threads: int) -> int:
    """Blocks of one size, whose number is a multiple of the threads."""
    most = max(min(max(BLOCK_BYTES // row_bytes, WALKS), MAX_BLOCK_ROWS, splits.MAX_JOB // row_cycles), 1)
    block = max(splits.ceil_div(rows, splits.round_up(max(splits.ceil_div(rows, most), 1), threads)), 1)
    return splits.round_up(block, WALKS) if block > WALKS else block


def lower_tree_ensemble(context: Context, task: Task, op: TreeEnsemble) -> None:
    forest, adds = op.forest, op.aggregate in ("sum", "mean")
    leaves = _without_zeros(forest.leaves) if adds else forest.leaves
    counts, targets = np.diff(leaves.bounds), len(forest.base)
    single = bool(counts.max() <= 1 and (adds or counts.all()))  # In a sum, no weight is a weight of zero.
    tables = _tables(forest, leaves, single=single)

    x = dense(context, context.layout[task.inputs[0]], (0, 1))
    (rows, features), width = x.shape, len(tables.columns)
    row_bytes, row_cycles = (
        width * x.dtype.itemsize + 8 * targets,
        STEP_CYCLES * (forest.steps + width + targets),
    )
    block = sizes.call(_block_rows, rows, row_bytes, row_cycles, context.threads)
    jobs, units = splits.grid([sizes.ceil_div(rows, block)], block * row_cycles, context.threads)
    arguments = {
        "source": x,
        "result": dense_result(context, task.output, (0, 1)),
        **{name: constant_view(constant(table)) for name, table in tables._asdict().items()},
        "leaf_bytes": len(counts) * node_dtype(x.dtype).itemsize,
        "rows": rows,
        "features": features,
        "trees": len(forest.roots),
        "column_count": width,
        "targets": targets,
        "block_rows": block,
        "grid": units,
    }
    # A walk that waits at a leaf reads the key at the leaf's `column`, and ignores it.
    scratch = block * row_bytes + 8 * (int(counts.max()) + 2)
    kernel = WalkTrees(x.dtype, op.aggregate, single)
    context.step("tree walks", kernel, arguments, jobs, scratch=scratch)
