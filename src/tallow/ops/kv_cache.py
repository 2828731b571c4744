"""A paged KV cache: the op that writes it, and the attention that reads it.

A cache is [pages, heads, slots, size], or, if `turned`, [pages, heads, size, slots]. A step is a flat list
of tokens. Token t belongs to the sequence whose pages are row `sequences[t]` of `table`, and position p of
that sequence is slot `p % slots` of page `table[sequences[t], p // slots]`. All of these are int32 data,
so one binding serves every length. Only the slots and table entries that a token uses are read or checked.
"""

from __future__ import annotations

import numpy as np

from tallow.ir.formula import where
from tallow.ir.graph import Op, Value
from tallow.ir.guards import SizeFacts, at_least, equal
from tallow.ir.sizes import Dim, Shape, static
from tallow.ir.types import FLOAT16, FLOAT32, INT32, TensorType, replaced
from tallow.ops.builder import GraphBuilder
from tallow.ops.compose import indexing
from tallow.ops.compose.arithmetic import along
from tallow.ops.compose.slicing import pad
from tallow.ops.composite import Composite
from tallow.ops.movement import index_error
from tallow.ops.state import WriteOp

CACHE_DTYPES = FLOAT16, FLOAT32
PADDING = -1  # The sequence of a token that writes nothing and sees nothing.


def cache_axes(shape: Shape, turned: bool) -> Shape:
    """Pages, heads, slots and size."""
    return (*shape[:2], shape[3], shape[2]) if turned else shape


def _require_step(facts: SizeFacts, rows: TensorType, table: TensorType, *per_token: TensorType) -> None:
    if (rows.dtype, rows.rank) != (FLOAT32, 3):
        raise facts.error(f"the tokens' rows are {rows}", "give float32 of shape [tokens, heads, size]")
    if (table.dtype, table.rank) != (INT32, 2):
        raise facts.error(f"the page table is {table}", "give int32 of shape [sequences, pages]")
    for each in per_token:
        if (each.dtype, each.rank) != (INT32, 1):
            raise facts.error(f"sequences or positions are {each}", "give int32 of shape [tokens]")
        cause = "there are {} tokens, but {} sequences or positions"
        facts.require(equal(each.shape[0], rows.shape[0]), cause, rows.shape[0], each.shape[0])


def _axes_of(facts: SizeFacts, cache: TensorType, turned: bool) -> Shape:
    if cache.dtype not in CACHE_DTYPES or cache.rank != 4:
        raise facts.error(f"the KV cache is {cache}", "give float16 or float32 with four axes")
    return cache_axes(cache.shape, turned)


def _checked(indices: np.ndarray, size: int) -> np.ndarray:
    if (outside := (indices < 0) | (indices >= size)).any():
        raise index_error(int(indices[outside].flat[0]), size)
    return indices


def _places(
    cache: np.ndarray, table: np.ndarray, sequences: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Pages and slots, in a cache that is not turned."""
    _checked(sequences, len(table))
    columns, slots = np.divmod(_checked(positions, table.shape[1] * cache.shape[2]), max(cache.shape[2], 1))
    return _checked(table[sequences, columns], len(cache)), slots


class KeepSlots(Composite):
    """Pages of `length` slots: the first `counts[page]` of the past's, which is not turned, and then zeros.

    It only tidies a copy, and is left out where the past is updated in place.
    """

    length: Dim

    def infer(self, facts: SizeFacts, past: TensorType, counts: TensorType) -> TensorType:
        pages = _axes_of(facts, past, False)[0]
        assert (counts.dtype, counts.rank) == (INT32, 1)
        facts.require(
            equal(counts.shape[0], pages),
            "there are {} lengths for a past of {}",
            counts.shape[0],
            past.shape,
        )
        facts.require(
            at_least(self.length, past.shape[2]), "{} slots can't hold a past of {}", self.length, past.shape
        )
        return past.with_shape(replaced(past.shape, 2, self.length))

    def reference(self, past: np.ndarray, counts: np.ndarray) -> np.ndarray:
        result = np.zeros(static(replaced(past.shape, 2, self.length)), past.dtype)
        for page, count in enumerate(_checked(counts, past.shape[2] + 1)):
            result[page, :, :count] = past[page, :, :count]
        return result

    def decompose(self, g: GraphBuilder, past: Value, counts: Value) -> Value:
        held = past.shape[2]
        counts = along(g, indexing.checked(g, counts, held + 1), 0, 4)
        kept = g.pointwise(
            lambda x, slot, count: where(slot < count, x, 0), past, indexing.positions(g, held, 2, 4), counts
        )
        return pad(g, kept, (0, 0, 0, 0), (0, 0, self.length - held, 0))

    def flops(self, output: TensorType, *inputs: TensorType) -> Dim:
        return 0


class WriteCache(WriteOp):
    """The cache with `rows[t]`, rounded to its dtype, at `positions[t]` of each token's sequence.

    Of tokens in one place the last wins. After an index out of range no row is written.
    """

    turned: bool = False

    def infer(
        self,
        facts: SizeFacts,
        cache: TensorType,
        rows: TensorType,
        table: TensorType,
        sequences: TensorType,
        positions: TensorType,
    ) -> TensorType:
        _require_step(facts, rows, table, sequences, positions)
        _, heads, _, size = _axes_of(facts, cache, self.turned)
        for got, wanted in zip(rows.shape[1:], (heads, size), strict=True):
            cause = "new rows of {} don't fit a KV cache of {} heads of size {}"
            facts.require(equal(got, wanted), cause, rows.shape[1:], heads, size)
        return cache

    def reference(
        self,
        cache: np.ndarray,
        rows: np.ndarray,
        table: np.ndarray,
        sequences: np.ndarray,
        positions: np.ndarray,
    ) -> np.ndarray:
        result, real = cache.copy(), sequences != PADDING
        target = result.swapaxes(2, 3) if self.turned else result
        pages, slots = _places(target, table, sequences[real], positions[real])
        with np.errstate(over="ignore"):
            for page, slot, row in zip(pages, slots, rows[real], strict=True):
                target[page, :, slot] = row
        return result


class CachedAttention(Op):
    """Token t attends to the positions from `starts[t]` up to, but without, `stops[t]` of its sequence.

    q is [tokens, query heads, depth], and each head of the caches serves a run of query heads. `turned` is
    about the keys; values never are. A score is `scale` times the product, then `softcap * tanh(x / softcap)`
    unless that is zero, plus a `bias`, if given, of [tokens, query heads or 1, positions]. A token that sees
    nothing, or only scores of -inf, gives zeros.
    """

    scale: float
    turned: bool = False
    softcap: float = 0.0

    def infer(
        self,
        facts: SizeFacts,
        q: TensorType,
        keys: TensorType,
        values: TensorType,
        table: TensorType,
        sequences: TensorType,
        starts: TensorType,
        stops: TensorType,
        bias: TensorType | None = None,
    ) -> TensorType:
        _require_step(facts, q, table, sequences, starts, stops)
        (*of_keys, depth), (*of_values, width) = (
            _axes_of(facts, keys, self.turned),
            _axes_of(facts, values, False),
        )
        if keys.dtype != values.dtype:
            raise facts.error(f"the keys are {keys} but the values {values}", "cast them to one dtype")
        for a, b in zip(of_keys, of_values, strict=True):
            facts.require(equal(a, b), "the keys {} don't match the values {}", keys.shape, values.shape)
        cause = "the queries {} and the keys {} differ in their heads' size"
        facts.require(equal(q.shape[2], depth), cause, q.shape, keys.shape)
        cause, heads = "{} query heads can't share {} key heads", keys.shape[1]
        facts.require(at_least(heads, 1), cause, q.shape[1], heads)
        facts.require(equal(q.shape[1] % heads, 0), cause, q.shape[1], heads)
        if bias is not None:
            if (bias.dtype, bias.rank) != (FLOAT32, 3):
                raise facts.error(f"the bias is {bias}", "give float32 of shape [tokens, heads, positions]")
            for got, wanted in (bias.shape[0], q.shape[0]), (bias.shape[1], q.shape[1]):
                cause = "the bias {} does not fit the queries {}"
                facts.require(equal(got, 1 if got == 1 else wanted), cause, bias.shape, q.shape)
        return q.with_shape((*q.shape[:2], width))

    def reference(
        self,
        q: np.ndarray,
        keys: np.ndarray,
        values: np.ndarray,
        table: np.ndarray,
        sequences: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        bias: np.ndarray | None = None,
    ) -> np.ndarray:
        keys = keys.swapaxes(2, 3) if self.turned else keys
        (tokens, query_heads, depth), heads = q.shape, keys.shape[1]
        result = np.zeros((tokens, query_heads, values.shape[3]), FLOAT32)
        for t in np.flatnonzero((sequences != PADDING) & (starts < stops)):
            ends = np.array([starts[t], stops[t] - 1])
            _places(keys, table, sequences[[t, t]], ends)  # Before a range that may be huge.
            seen = np.arange(starts[t], stops[t])
            pages, slots = _places(keys, table, np.full_like(seen, sequences[t]), seen)
            k, v = (x[pages, :, slots].swapaxes(0, 1).astype(float) for x in (keys, values))
            with np.errstate(all="ignore"):
                scores = q[t].reshape(heads, query_heads // heads, depth) @ k.swapaxes(1, 2) * self.scale
                scores = scores.reshape(query_heads, len(seen))
                scores = self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores
                if bias is not None:
                    scores = scores + bias[t % len(bias)][:, _checked(seen, bias.shape[2])]
                peak = scores.max(1, keepdims=True)
                weights = np.exp(scores - np.where(np.isneginf(peak), 0, peak))
                weights /= np.where(np.isneginf(peak), 1, weights.sum(1, keepdims=True))
                result[t] = (weights.reshape(heads, -1, len(seen)) @ v).reshape(result[t].shape)
        return result

    def flops(self, output: TensorType, q: TensorType, *others: TensorType) -> Dim:
        """For one position of each token, as their number is data."""
        return 2 * (q.size + output.size)
