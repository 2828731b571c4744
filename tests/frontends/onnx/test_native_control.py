"""Loops and branches that run inside one native call, and those that must not."""

import time

import numpy as np
import pytest

import tallow
from frontends.onnx.models import assert_same, floats, ints, on_onnxruntime, parsed
from tallow.driver import trace
from tallow.frontends.common import subgraphs

NUMBERS = {name: np.int64(n) for n, name in enumerate(["zero", "one", "two", "three"])}
NUMBERS |= {"axis0": ints(0), "axis1": ints(1), "half": np.float32(0.5), "yes": np.array(True)}
NUMBERS |= {"w": floats(8, 8) / 3, "huge": np.int64(2**63 - 1)}
HEAD = "body = b (int64 i, bool c"


def model_of(text):
    return parsed(text, **{name: x for name, x in NUMBERS.items() if name in text})


def spans_of(model, feeds):
    spans = []
    with trace.listening(spans.append):
        results = list(model.run(feeds).values())
    return results, spans


def rows(*lengths, width=8):
    return [{"x": floats(length, width)} for length in lengths]


COUNT = "s = Shape(x)  n = Gather(s, zero)  first = Gather(x, zero)"
NATIVE = {
    "a recurrent cell": (
        f"""(float[n, 8] x) => (last, every) {{ {COUNT}
        last, every = Loop(n, yes, first) <{HEAD}, float[] h) => (bool c, float[] next, float[] seen) {{
            row = Gather(x, i)  p = MatMul(h, w)  q = Add(p, row)  next = Tanh(q)
            seen = Identity(next) }}> }}""",
        rows(1, 2, 37),
    ),
    "states that swap, and an old state that is stacked": (
        f"""(float[n, 8] x) => (a, b, old) {{ {COUNT}  second = Neg(first)
        a, b, old = Loop(n, yes, first, second) <{HEAD}, float[] p, float[] q)
            => (bool c, float[] u, float[] v, float[] o) {{
            v = Add(p, q)  u = Identity(q)  o = Identity(p) }}> }}""",
        rows(1, 2, 9),
    ),
    "two states with one value, and one that reads itself turned": (
        f"""(float[n, n] x) => (a, b) {{ {COUNT}
        a, b = Loop(n, yes, x, x) <{HEAD}, float[] p, float[] q) => (bool c, float[] u, float[] v) {{
            t = Transpose(p)  d = Sub(t, q)  u = Mul(d, half)  v = Identity(u) }}> }}""",
        rows(3, width=3) + rows(19, width=19),
    ),
    "rows written in place": (
        f"""(float[n, 8] x) => (y) {{ {COUNT}
        y = Loop(n, yes, x) <{HEAD}, float[] m) => (bool c, float[] next) {{
            j = Sub(i, one)  before = Gather(m, j)  row = Gather(m, i)  sum = Add(before, row)
            at = Unsqueeze(i, axis0)  next = ScatterND(m, at, sum) }}> }}""",
        rows(1, 13),
    ),
    "a window that moves": (
        f"""(float[n, 8] x) => (y) {{ {COUNT}  trips = Div(n, three)
        y = Loop(trips, yes) <{HEAD}) => (bool c, float[] seen) {{
            a = Mul(i, three)  z = Add(a, two)  from = Unsqueeze(a, axis0)  to = Unsqueeze(z, axis0)
            part = Slice(x, from, to, axis0)  f = Cast <to = 1> (a)  seen = Add(part, f) }}> }}""",
        rows(3, 14, 30),
    ),
    "nested loops that append to one list": (
        f"""(float[n, 8] x) => (y) {{ {COUNT}  none = SequenceConstruct(half)
        all = Loop(n, yes, none) <{HEAD}, seq(float[]) l) => (bool c, seq(float[]) l2) {{
            row = Gather(x, i)
            l2 = Loop(three, yes, l) <body = d (int64 j, bool e, seq(float[]) m)
            => (bool e, seq(float[]) m2) {{
                cell = Gather(row, j)  root = Exp(cell)  m1 = SequenceInsert(m, cell)
                m2 = SequenceInsert(m1, root) }}> }}>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all) }}""",
        rows(1, 5),
    ),
    "an inner loop that runs as often as the outer one has": (
        f"""(float[n, 8] x) => (y) {{ {COUNT}
        y = Loop(n, yes, first) <{HEAD}, float[] h) => (bool c, float[] next) {{
            next = Loop(i, yes, first) <body = d (int64 j, bool e, float[] m) => (bool e, float[] m2) {{
                t = Mul(h, half)  u = Sin(m)  m2 = Add(u, t) }}> }}> }}""",
        rows(1, 6),
    ),
    "a branch on each row": (
        f"""(float[n, 8] x) => (y) {{ {COUNT}
        y = Loop(n, yes, first) <{HEAD}, float[] h) => (bool c, float[] next) {{
            row = Gather(x, i)  top = ReduceMean <keepdims = 0> (row)  low = ReduceMean <keepdims = 0> (h)
            up = Greater(top, low)
            next = If(up) <then_branch = t () => (float[] p) {{ p = MatMul(row, w) }},
                           else_branch = f () => (float[] p) {{ p = Identity(h) }}> }}> }}""",
        rows(1, 21),
    ),
    "a while loop": (
        """(float[n, 8] x) => (y, count) {
        y, count = Loop(huge, yes, x, zero) <body = b (int64 i, bool c, float[] h, int64 k)
            => (bool more, float[] next, int64 k2) {
            next = Mul(h, half)  top = ReduceMax <keepdims = 0> (next)  t = Mul(top, top)  u = Add(t, half)
            more = Greater(u, half)
            k2 = Add(k, one) }> }""",
        rows(1, 5),
    ),
    "a loop that ends early with its rows": (
        f"""(float[n, 8] x) => (y) {{ {COUNT}
        y = Loop(n, yes) <{HEAD}) => (bool more, float[] row) {{
            row = Gather(x, i)  cell = Gather(row, zero)  more = Less(cell, half) }}> }}""",
        rows(1, 7, 30, 31),
    ),
    "columns of a list": (
        f"""(float[n, 8] x) => (y) {{ parts = SplitToSequence <axis = 1, keepdims = 0> (x)
            k = SequenceLength(parts)
        y = Loop(k, yes) <{HEAD}) => (bool c, float[] seen) {{ part = SequenceAt(parts, i)
            seen = Neg(part) }}> }}""",
        rows(1, 7),
    ),
    "a scan along columns": (
        """(float[n, 8] x) => (last, every) { first = ReduceMax <keepdims = 0> (x, axis1)
        last, every = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1],
            body = b (float[] s, float[] column) => (float[] next, float[] seen) { next = Add(s, column)
            seen = Mul(next, s) }> }""",
        rows(1, 23),
    ),
}


@pytest.mark.parametrize("guard", [pytest.param("", marks=pytest.mark.slow), "both"])
@pytest.mark.parametrize("name", NATIVE)
def test_no_trip_goes_through_python(name, guard, monkeypatch):
    monkeypatch.setenv("TALLOW_GUARD", guard)
    text, calls = NATIVE[name]
    model = tallow.load(proto := model_of(text), "cpu", threads=2)
    for feeds in calls:
        results, spans = spans_of(model, feeds)
        assert_same(results, on_onnxruntime(proto, feeds))
        assert not [span.name for span in spans if span.phase == "host steps"]


IN_STAGES = {
    "a last chunk that is shorter": f"""(float[n, 8] x) => (y) {{ {COUNT}  m = Add(n, two)
            trips = Div(m, three)
        y = Loop(trips, yes, first) <{HEAD}, float[] h) => (bool c, float[] next) {{
            a = Mul(i, three)  z = Add(a, three)  from = Unsqueeze(a, axis0)  to = Unsqueeze(z, axis0)
            part = Slice(x, from, to, axis0)  mean = ReduceMean <keepdims = 0> (part, axis0)
            next = Add(h, mean) }}> }}""",
    "a prefix that grows": f"""(float[n, 8] x) => (y) {{ {COUNT}  none = SequenceEmpty()
        all = Loop(n, yes, none) <{HEAD}, seq(float[]) l) => (bool c, seq(float[]) l2) {{
            to = Unsqueeze(i, axis0)  part = Slice(x, axis0, to, axis0)  l2 = SequenceInsert(l, part) }}>
        y = ConcatFromSequence <axis = 0> (all) }}""",
    "one list appended to twice": f"""(float[n, 8] x) => (seq(float[]) a, seq(float[]) b) {{ {COUNT}
            none = SequenceConstruct(x)
        all = Loop(n, yes, none) <{HEAD}, seq(float[]) l)
            => (bool c, seq(float[]) l2) {{ l2 = SequenceInsert(l, first) }}>
        a = SequenceInsert(all, x)  b = SequenceInsert(all, half) }}""",
    "a branch that only fits some sizes": """(float[n, 8] x) => (y) { s = Shape(x)  n = Gather(s, zero)
            f = Cast <to = 1> (n)
        e = Abs(x)  top = ReduceMax <keepdims = 0> (e)  z = Min(top, half)  g = Mul(f, z)
            r = Cast <to = 7> (g)  fits = Equal(r, three)
        y = If(fits) <then_branch = t () => (float[] p) <int64[2] to = {3, 16}> { m = Reshape(x, to)
            p = ReduceMax(m) },
                      else_branch = f () => (float[] p) { p = ReduceMin(x) }> }""",
}


@pytest.mark.parametrize("name", IN_STAGES)
def test_sizes_that_depend_on_the_path(name):
    model = tallow.load(proto := model_of(IN_STAGES[name]), "cpu", threads=1)
    for feeds in rows(6, 5, 9, 4, 6):
        assert_same(list(model.run(feeds).values()), on_onnxruntime(proto, feeds))


def test_a_loop_that_outgrows_its_room_is_run_again(monkeypatch):
    monkeypatch.setattr(subgraphs, "MAX_STACK_BYTES", 8 * subgraphs.MIN_STACK_ROWS)
    text = f"""(int64 last) => (y) {{ y = Loop(huge, yes) <{HEAD})
            => (bool more, int64 j) {{ more = Less(i, last)  j = Neg(i) }}> }}"""
    model = tallow.load(model_of(text), "cpu", threads=1)
    for last in 3, 62, 63, 64, 200, 0:
        assert_same(model.run({"last": np.array(last)})["y"], -np.arange(last + 1))


def test_what_is_the_same_on_every_trip_is_done_once():
    model = model_of(
        f"""(float[n, 8] x, int64 trips, int64 at) => (y) {{
        y = Loop(trips, yes, x) <{HEAD}, float[] h) => (bool c, float[] next) {{
            keys = MatMul(x, w)  row = Gather(x, at)  next = Sum(h, keys, row) }}> }}"""
    )
    loaded, x = tallow.load(model, "cpu", threads=1), floats(5, 8)
    for trips, at in (100, 1), (0, 99):  # The index is only checked if a trip reads it.
        feeds = {"x": x, "trips": np.array(trips), "at": np.array(at)}
        results, spans = spans_of(loaded, feeds)
        assert_same(results, on_onnxruntime(model, feeds), 1e-4)
        steps = [span.detail for span in spans if span.phase == "kernels"]
        assert [step.flops for step in steps if "matmul" in step.algorithm] == [2 * 5 * 8 * 8]
        assert sum(step.flops for step in steps) >= trips * x.size
    with pytest.raises(tallow.InputError, match="99 is out of range"):
        loaded.run(feeds | {"trips": np.array(1)})


def test_a_new_number_of_trips_needs_no_binding():
    text = f"""(float[3] x, int64 n) => (y) {{ y = Loop(n, yes, x) <{HEAD}, float[] h)
            => (bool c, float[] g) {{ g = Add(h, half) }}> }}"""
    model, x = tallow.load(model_of(text), "cpu", threads=1), np.zeros(3, np.float32)
    model.run({"x": x, "n": np.array(1)})
    before = tallow.stats().bindings
    for n in 0, 7, 100_000:
        assert_same(model.run({"x": x, "n": np.array(n)})["y"], x + n / 2)
    assert tallow.stats().bindings == before


def test_each_trip_draws_new_random_numbers():
    text = f"""(int64 n) => (y) {{ y = Loop(n, yes) <{HEAD})
            => (bool c, float[] r) {{ r = RandomNormal <shape = [2]> () }}> }}"""
    assert len(np.unique(tallow.load(model_of(text), "cpu").run({"n": np.array(5)})["y"])) == 10


def test_half_precision_states_keep_their_type():
    text = f"""(float16[n] x) => (y, every) {{
        y, every = Loop(three, yes, x) <{HEAD}, float16[] h)
            => (bool c, float16[] g, float16[] s) {{ g = Add(h, x)  s = Neg(h) }}> }}"""
    x = np.arange(5, dtype=np.float16)
    assert_same(
        list(tallow.load(model_of(text), "cpu").run({"x": x}).values()),
        [4 * x, np.stack([-x, -2 * x, -3 * x])],
    )


def test_a_queued_endless_loop_can_be_cancelled():
    text = f"""(float[3] x) => (y) {{ y = Loop(huge, yes, x) <{HEAD}, float[] h)
            => (bool c, float[] g) {{ g = Neg(h) }}> }}"""
    model = tallow.load(model_of(text), "cpu", threads=1)
    model.warm()
    pending = model.submit({"x": floats(3)})
    time.sleep(0.05)
    pending.cancel()
    tallow.synchronize()
    with pytest.raises(tallow.CancelledError):
        pending.result()
