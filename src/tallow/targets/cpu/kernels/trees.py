"""Walks decision trees.

Which way a row goes can't be predicted, so a step has no branch, and several walks advance together
to hide each other's loads: rows through one tree, or one row through neighbouring trees. Either way a
row's weights are added in the order of the trees.

Features are first turned into integers of the same order, once for each row. That settles NaN, and
keeps subnormal numbers apart from zero.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from tallow.ops.trees import Aggregate
from tallow.targets.cpu.codegen.builder import F64, I32, I64, U8, Type, Val
from tallow.targets.cpu.kernel import Job, Kernel
from tallow.targets.cpu.kernels.operands import each_unit, grid_parameters
from tallow.targets.cpu.parameters import SIZE, Address, Parameters, named_sizes

WALKS = 8
STEPS_PER_TEST = 2  # Of whether all the walks have ended.
LINK_BYTES = 8  # A link is a node's distance from the first split in these units. Leaves lie before it.
_U32 = Type("u", 32)


def node_dtype(dtype: np.dtype) -> np.dtype:
    """A leaf links to itself, so a walk that has ended can step on.

    Its `key` is its weight and its `column` the target or, if leaves have several, they are the first
    of its entries and their number. No `column` of a leaf is above the number of targets.
    """
    return np.dtype([("links", "i4", 2), ("key", f"i{dtype.itemsize}"), ("column", "u4")], align=True)


def entry_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype([("weight", dtype), ("target", "u4")], align=True)


def ordered_keys(numbers: np.ndarray) -> np.ndarray:
    """What the kernel compares in place of these floats. NaN is below them all."""
    bits = numbers.view(f"i{numbers.itemsize}")
    limits = np.iinfo(bits.dtype)
    return np.where(np.isnan(numbers), limits.min, np.where(bits < 0, -(bits & limits.max), bits))


class WalkTrees(Kernel):
    """Takes dense rows through every tree, a block of them at a time.

    A column is twice a feature, plus one if NaN counts as above every number and not below.
    The scratch holds a block's keys, and after them its float64 totals and eight spare bytes.
    """

    dtype: np.dtype
    aggregate: Aggregate
    single: bool  # Whether each leaf has one weight.

    def parameters(self) -> Parameters:
        return {
            "source": Address(Type("i", 8 * self.dtype.itemsize)),  # Floats, as their bits.
            "result": Address(Type.of(self.dtype)),
            "nodes": Address(U8),
            "entries": Address(U8),
            "roots": Address(I32),
            "columns": Address(_U32),
            "base": Address(F64),
            "leaf_bytes": SIZE,  # Of the nodes, which come before the splits.
            **named_sizes("rows", "features", "trees", "column_count", "targets", "block_rows"),
            "grid": grid_parameters(1),
        }

    def emit(self, job: Job) -> None:
        k, number, key = job.k, Type.of(self.dtype), Type("i", 8 * self.dtype.itemsize)
        a = job.arguments
        x, result, nodes, entries = a.source, a.result, a.nodes, a.entries
        roots, columns, base = a.roots, a.columns, a.base
        splits = (nodes + a.leaf_bytes).pointing_to(I64)
        rows, features, trees, width = a.rows, a.features, a.trees, a.column_count
        targets, block = a.targets, a.block_rows
        keys = job.scratch.pointing_to(key)
        totals = (keys + ((block * width + 1) & -2)).pointing_to(F64)
        walker = _Walker(self, splits, entries)

        with each_unit(job) as (part,):
            first = part * block
            count = k.min(rows - first, block)
            with k.loop(0, count) as row, k.loop(0, width) as each:
                column = columns[each.index].to(I64)
                bits = x[(first + row.index) * features + (column >> 1)]
                keys[row.index * width + each.index] = self._key(bits, column)
            with k.loop(0, count * targets) as each:
                totals[each.index] = 0 if self.aggregate in ("sum", "mean") else np.nan

            grouped = count & -WALKS
            with k.when(grouped > 0), k.loop(0, trees) as tree, k.loop(0, grouped, WALKS) as row:
                group = [row.index + offset for offset in range(WALKS)]
                leaves = walker.walk([roots[tree.index].to(I64)] * WALKS, [keys + i * width for i in group])
                for leaf, i in zip(leaves, group, strict=True):
                    walker.add(leaf, totals + i * targets)
            with k.loop(grouped, count) as row, k.loop(0, trees, WALKS) as tree:
                group = [tree.index + offset for offset in range(WALKS)]
                starts = [roots[k.min(i, trees - 1)].to(I64) for i in group]
                leaves = walker.walk(starts, [keys + row.index * width] * WALKS)
                for leaf, i in zip(leaves, group, strict=True):
                    with k.when(i < trees):
                        walker.add(leaf, totals + row.index * targets)

            with k.loop(0, count) as row, k.loop(0, targets) as target:
                total = totals[row.index * targets + target.index]
                if self.aggregate == "mean":
                    total = total / trees.to(F64)
                elif self.aggregate != "sum":
                    total = k.select(total.equals(total), total, 0)
                result[(first + row.index) * targets + target.index] = (total + base[target.index]).to(number)

    def _key(self, bits: Val, column: Val) -> Val:
        k, limits = bits.k, np.iinfo(f"i{self.dtype.itemsize}")
        size, infinity = bits & limits.max, int(ordered_keys(np.array(np.inf, self.dtype)))
        for_nan = (column & 1).to(bits.type) * -1 + limits.min  # One less wraps round to the largest.
        return k.select(size > infinity, for_nan, k.select(bits < 0, -size, size))


class _Walker:
    def __init__(self, kernel: WalkTrees, splits: Val, entries: Val) -> None:
        self.k, self.kernel, self.splits, self.entries = splits.k, kernel, splits, entries
        self.node, self.entry = node_dtype(kernel.dtype), entry_dtype(kernel.dtype)

    @staticmethod
    def _field(record: Val, layout: np.dtype, name: str, type_: Type) -> Val:
        assert layout.fields is not None
        return (record.pointing_to(U8) + layout.fields[name][1]).pointing_to(type_)

    def _step(self, link: Val, keys: Val) -> Val:
        node = self.splits + link
        column = self._field(node, self.node, "column", _U32).load().to(I64)
        second = keys[column] > self._field(node, self.node, "key", keys.pointee).load()
        return self._field(node, self.node, "links", I32)[second.to(I64)].to(I64)

    def walk(self, links: Sequence[Val], keys: Sequence[Val]) -> list[Val]:
        """The leaves that these nodes lead to, each for its row of keys."""
        k = self.k
        with k.loop(0, 1, 1, links) as loop:
            for _ in range(STEPS_PER_TEST):
                loop.carried = [self._step(link, row) for link, row in zip(loop.carried, keys, strict=True)]
            # The loop goes on while its next index is below 1: until every link has a leaf's sign.
            loop.index = k.select(functools.reduce(operator.and_, loop.carried) < 0, 0, -1)
        return loop.carried

    def add(self, leaf: Val, totals: Val) -> None:
        node, number = self.splits + leaf, Type.of(self.kernel.dtype)
        column = self._field(node, self.node, "column", _U32).load().to(I64)
        if self.kernel.single:
            return self._combine(totals + column, self._field(node, self.node, "key", number).load())
        first = self._field(node, self.node, "key", Type("i", number.bits)).load().to(I64)
        with self.k.loop(first, first + column) as each:
            entry = self.entries + each.index * self.entry.itemsize
            target = self._field(entry, self.entry, "target", _U32).load().to(I64)
            self._combine(totals + target, self._field(entry, self.entry, "weight", number).load())

    def _combine(self, place: Val, weight: Val) -> None:
        total, weight, aggregate = place.load(), weight.to(F64), self.kernel.aggregate
        if aggregate in ("sum", "mean"):
            place.store(total + weight)
        else:
            place.store(self.k.intrinsic(f"{aggregate}num", total, weight))  # NaN loses.
