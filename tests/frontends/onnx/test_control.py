"""If, Loop, Scan, functions and sequences."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tallow
from frontends.onnx.models import assert_same, floats, ints, load, on_onnxruntime, parsed


def agree_on(model, *calls):
    """One loaded model serves all the calls, in turn and then again."""
    loaded, wanted = load(model), [on_onnxruntime(model, feeds) for feeds in calls]
    for feeds, outputs in zip(calls * 2, wanted * 2, strict=True):
        assert_same(list(loaded.run(feeds).values()), outputs)


def test_nested_branches_read_outer_values():
    model = parsed(
        """(float[n] x, bool a) => (float[m] y) {
            only_inner = Mul(x, w)
            total = ReduceSum <keepdims = 0> (x)
            b = Greater(total, w)
            y = If(a) <
                then_branch = t () => (float[m] p) {
                    local = Neg(x)
                    p = If(b) <
                        then_branch = tt () => (float[m] q) { q = Concat <axis = 0> (local, only_inner) },
                        else_branch = tf () => (float[m] q) <float own = {3}> { q = Add(local, own) }>
                },
                else_branch = f () => (float[m] p) { local = Abs(x) p = Add(local, w) }>
        }""",
        w=np.float32(2),
    )
    agree_on(
        model,
        *(
            {"x": floats(n) + shift, "a": np.array(a)}
            for n, shift, a in itertools.product([3, 5], [-9, 9], [True, False])
        ),
    )


@pytest.mark.parametrize("condition", ["s = Size(x) c = Equal(s, six)", "c = Equal(rate, six)"])
def test_a_branch_on_a_size_or_a_small_input_stays_in_one_graph(condition):
    model = parsed(
        f"""(float[n] x, int64 rate) => (y) {{ {condition}
            y = If(c) <then_branch = t () => (p) {{ p = Reshape(x, shape) }},
                       else_branch = f () => (p) {{ p = Neg(x) }}>
        }}""",
        six=np.int64(6),
        shape=ints(2, 3),
    )
    loaded = load(model)
    for size in (6, 4, 5):
        before, x = tallow.stats().plans, floats(size)
        assert_same(loaded.run({"x": x, "rate": np.array(size)})["y"], x.reshape(2, 3) if size == 6 else -x)
        assert tallow.stats().plans - before == (size != 5)


LOOP = """(int64 most, bool go, float[n] x) => (float[m] grown, float[k, n] history) {
    scale = Abs(x)
    grown, history = Loop(most, go, x) <
        body = b (int64 i, bool c, float[m] s) => (bool more, float[m2] next, float[n] seen) {
            f = Cast <to = 1> (i)
            seen = Mul(scale, f)
            next = Concat <axis = 0> (s, seen)
            more = Less(i, four)
        }>
}"""


def test_a_loop_ends_by_count_or_by_condition_while_its_state_grows():
    calls = [
        {"most": np.array(most), "go": np.array(True), "x": floats(n)}
        for most, n in [(3, 2), (99, 3), (1, 1)]
    ]
    agree_on(parsed(LOOP, four=np.int64(4)), *calls)


@pytest.mark.parametrize("most, go", [(0, True), (-1, True), (5, False)])
def test_a_loop_that_never_starts(most, go):
    results = load(parsed(LOOP, four=np.int64(4))).run(
        {"most": np.array(most), "go": np.array(go), "x": floats(2)}
    )
    assert_same(results["grown"], floats(2))
    assert results["history"].shape == (0, 2)


@pytest.mark.parametrize("declared", ["float[] seen", "seen", "float[a, b] seen"])
def test_the_stack_of_a_loop_that_never_starts_joins_others(declared):
    model = parsed(
        f"""(float[n, 3] x, int64 trips) => (joined, counts) {{
            last, trail, counts = Loop(trips, , x) <
                body = b (int64 i, bool go, float[] s) => (bool on, float[] next, {declared}, count) {{
                    on = Identity(go)  next = Add(s, s)  seen = Neg(s)  count = Shape(s)
                }}>
            head = Unsqueeze(last, first)
            joined = Concat <axis = 0> (head, trail)
        }}""",
        first=ints(0),
    )
    loaded = load(model)
    for rows, trips in (2, 0), (2, 2), (5, 0):
        x = floats(rows, 3)
        wanted = [np.stack([x * 2**trips, *(-x * 2**i for i in range(trips))]), np.tile(x.shape, (trips, 1))]
        assert_same(list(loaded.run({"x": x, "trips": np.array(trips)}).values()), wanted)


PASSING_ON = """(float[n] x, float[n] a, float[n] b, int64 trips)
    => (float[m] grown, float[n] p, float[n] q, float[k, n] seen, fixed) {
    grown, p, q, seen, fixed = Loop(trips, , x, a, b) <
        body = f (int64 i, bool go, float[] s, float[] u, float[] v) => (bool on, s2, u2, v2, w, c) {
            on = Identity(go)  s2 = Concat <axis = 0> (s, u)
            u2 = Identity(v)  v2 = Identity(u)  w = Identity(u)
            c = Constant <value = int64[2] {4, 5}> ()
        }>
}"""


@pytest.mark.parametrize("dtype, name", [(np.float32, "float"), (np.float16, "float16"), (np.int32, "int32")])
def test_a_body_in_python_passes_on_inputs_and_constants(dtype, name):
    model = load(parsed(PASSING_ON.replace("float", name)))
    for trips, n in (0, 3), (3, 3), (2, 3), (3, 3), (0, 2), (1, 2):
        x, *pair = (9 * floats(3, n, seed=trips)).astype(dtype)
        seen = np.array([pair[i % 2] for i in range(trips)], dtype).reshape(trips, n)
        results = list(model.run({"x": x, "a": pair[0], "b": pair[1], "trips": np.array(trips)}).values())
        wanted = np.append(x, seen), pair[trips % 2], pair[1 - trips % 2], seen, np.tile([4, 5], (trips, 1))
        assert_same(results, wanted, 0)
        for result in results:
            assert not np.shares_memory(result, x.base)
            result.fill(0)  # The next call must not see this.


def test_threads_share_the_calls_of_a_body_in_python():
    model = load(parsed(PASSING_ON))

    def check(seed):
        x, a, b = floats(3, 1 + seed % 5, seed=seed)
        grown = model.run({"x": x, "a": a, "b": b, "trips": np.array(seed % 7)})["grown"]
        assert_same(grown, np.concatenate([x, *[a, b] * 3][: 1 + seed % 7]), 0)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(200)))


def test_scan_outputs_that_differ_in_shape_are_refused():
    model = load(parsed(PASSING_ON.replace("w = Identity(u)", "w = Identity(s)")))
    x = floats(3)
    with pytest.raises(tallow.InputError, match=r"Loop.*must have the same shape"):
        model.run({"x": x, "a": x, "b": x, "trips": np.array(2)})


SLICED_BY_DATA = """(float[n, m] x, int64[k, 2] bounds, int64[1] row) => (part, doubled) {
    pair = Gather(bounds, row)  start = Gather <axis = 1> (pair, zero)  end = Gather <axis = 1> (pair, one)
    part = Slice(x, start, end, axis, step)  doubled = Add(part, part)
}"""


@pytest.mark.parametrize("name", ["float", "float16", "int64"])
@pytest.mark.parametrize("axis, step", [(0, 1), (-1, 2), (0, -1), (1, -3)])
def test_data_says_where_a_slice_starts(name, axis, step):
    constants = {"zero": np.int64(0), "one": np.int64(1), "axis": ints(axis), "step": ints(step)}
    model = parsed(SLICED_BY_DATA.replace("float", name), **constants)
    bounds = np.array(list(itertools.product([-(2**63), -8, -2, 0, 3, 7, 2**30], repeat=2)))
    x = np.arange(35).reshape(7, 5).astype("float32" if name == "float" else name)
    calls = [{"x": x, "bounds": bounds, "row": ints(row)} for row in range(len(bounds))]
    agree_on(model, *calls)
    assert not np.shares_memory(load(model).run(calls[6 if step > 0 else -7])["part"], x)


def test_slices_of_one_length_share_their_bindings():
    constants = {"zero": np.int64(0), "one": np.int64(1), "axis": ints(0), "step": ints(1)}
    model, x = load(parsed(SLICED_BY_DATA, **constants)), floats(40, 3)
    counts = set()
    for start in range(30):
        results = model.run({"x": x, "bounds": np.tile([start, start + 4], (99, 1)), "row": ints(0)})
        assert_same(results["doubled"], 2 * x[start : start + 4], 0)
        counts.add(tallow.stats().bindings)
    assert len(counts) == 1


def test_calls_of_one_shape_follow_their_contents_and_their_outputs():
    model = parsed(
        """(float[n] x, int64[1] end, float[1] w) => (found, total) {
            head = Slice(x, zero, end)  scaled = Mul(head, w)  found = NonZero(scaled)
            total = ReduceSum(found)
        }""",
        zero=ints(0),
        w=np.float32([1]),
    )
    loaded, random = load(model), np.random.default_rng(0)
    for end, w, outputs in 3 * list(itertools.product([2, 5], [None, 0], [None, ["total"]])):
        x = random.integers(0, 2, 6).astype(np.float32)
        feeds = {"x": x, "end": ints(end)} | ({} if w is None else {"w": np.float32([w])})
        found = np.array(x[: end if w is None else 0].nonzero())
        wanted = [found, found.sum(keepdims=True)]
        assert_same(list(loaded.run(feeds, outputs).values()), wanted[1:] if outputs else wanted)


def test_a_scan_over_nothing_keeps_the_other_axes():
    model = parsed(
        """(float[n] first, float[t, n] x) => (last, trail) {
            last, trail = Scan(first, x) <num_scan_inputs = 1, scan_output_axes = [-1],
                body = b (s, row) => (next, seen) { next = Add(s, row)  seen = Greater(s, row) }>
        }"""
    )
    results = load(model).run({"first": floats(3), "x": floats(0, 3)})
    assert_same(list(results.values()), [floats(3), np.empty((3, 0), bool)])


def test_a_body_that_never_runs_need_not_fit_its_inputs():
    model = parsed(
        """(float[n] x, int64 trips) => (y) {
            y = Loop(trips, "") <body = b (int64 i, bool go) => (bool on, float[2, k] seen) {
                on = Identity(go)  seen = Reshape(x, shape)
            }>
        }""",
        shape=ints(2, 2),
    )
    assert load(model).run({"x": floats(3), "trips": np.array(0)})["y"].shape == (0, 2, 0)


def test_a_list_that_turns_out_empty_joins_a_tensor_of_any_rank():
    model = load(parsed("(float[n] none, float[2, 3] x) => (y) { y = Concat <axis = 1> (none, x) }"))
    assert_same(model.run({"none": floats(0), "x": floats(2, 3)})["y"], floats(2, 3))
    with pytest.raises(tallow.ShapeError):
        model.run({"none": floats(2), "x": floats(2, 3)})


def test_nested_loops_fill_and_read_a_sequence():
    model = parsed(
        """(float[n, 2] x, int64 count) => (float[k, 2] y, seq(float[2]) items) {
            rows = SplitToSequence <keepdims = 0> (x)
            none = SequenceEmpty()
            items = Loop(count, , none) <
                body = outer (int64 i, bool c, seq(float[2]) s) => (bool c2, seq(float[2]) s2) {
                row = SequenceAt(rows, i)
                doubled = Loop(i, , row) <
                    body = inner (int64 j, bool d, float[2] r) => (bool d2, float[2] r2) {
                    d2 = Identity(d)  r2 = Add(r, r)
                }>
                c2 = Identity(c)
                s2 = SequenceInsert(s, doubled, zero)
            }>
            y = ConcatFromSequence <axis = 0, new_axis = 1> (items)
        }""",
        zero=np.int64(0),
    )
    agree_on(
        model, {"x": floats(4, 2), "count": np.array(4)}, {"x": floats(50, 2) / 2**40, "count": np.array(40)}
    )
    with pytest.raises(tallow.InputError, match=r"SequenceAt.*index 2 is out of range"):
        load(model).run({"x": floats(2, 2), "count": np.array(3)})


ENDLESS = """(float[1] x) => (float[1] y) {
    y = Loop("", "", x) <body = b (int64 i, bool c, float[1] s) => (bool c, float[1] t) { t = Neg(s) }>
}"""


def test_a_timeout_ends_an_endless_loop():
    with pytest.raises(tallow.TimedOutError):
        load(parsed(ENDLESS)).run({"x": floats(1)}, timeout=0.2)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_ends_an_endless_loop():
    model, previous = load(parsed(ENDLESS)), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            model.run({"x": floats(1)})
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("axes, directions", [([0, 1], [0, 0]), ([-2, 1], [1, 0]), ([1, 0], [0, 1])])
def test_scan_along_any_axis_in_either_direction(axes, directions):
    model = parsed(
        f"""(float[3] start, float[3, 3] a, float[3, 3] b) => (float[3] last, float[3, 3] p, float[3, 3] q) {{
            last, p, q = Scan(start, a, b) <
                num_scan_inputs = 2, scan_input_axes = {axes}, scan_input_directions = {directions},
                scan_output_axes = {axes[::-1]}, scan_output_directions = {directions[::-1]},
                body = f (float[3] s, float[3] u, float[3] v) => (float[3] t, float[3] m, float[3] n) {{
                    m = Mul(s, u)  t = Add(m, v)  n = Sub(t, start)
                }}>
        }}"""
    )
    agree_on(model, {"start": floats(3), "a": floats(3, 3), "b": floats(3, 3, seed=1)})


def test_functions_pass_on_attributes_and_absent_inputs():
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    model = parsed(
        f"""(float[n] x) => (a, b) {{ a = local.Outer <slope = 0.5> (x) b = local.Outer(x, top) }}
        {head} Outer <slope: float = 0.25> (x, high) => (y) {{
            t = local.Inner <k: float = @slope> (x)  y = Clip(t, , high)
        }}
        {head} Inner <k> (x) => (y) {{ y = LeakyRelu <alpha: float = @k> (x) }}""",
        top=np.float32(0.1),
    )
    x = floats(20)
    assert_same(
        list(load(model).run({"x": x}).values()), [np.maximum(x, x / 2), np.maximum(x, x / 4).clip(None, 0.1)]
    )


@pytest.mark.parametrize("size", ["6", "n"])
def test_sequence_edits(size):
    model = parsed(
        f"""(float[{size}] x, int64 at) => (float[k] y, int64 length, float[j] picked) {{
            parts = SplitToSequence(x, four)
            longer = SequenceInsert(parts, x)
            shorter = SequenceErase(longer, zero)
            y = ConcatFromSequence <axis = 0> (shorter)
            length = SequenceLength(longer)
            picked = SequenceAt(longer, at)
        }}""",
        four=np.int64(4),
        zero=np.int64(0),
    )
    agree_on(model, *({"x": floats(6), "at": np.array(at)} for at in (0, -1, 1)))


@pytest.mark.parametrize("size", ["3", "n"])
@pytest.mark.parametrize("split", [np.int64(1), ints(1, 1, 1)], ids=["scalar", "list"])
def test_a_scalar_split_of_one_may_drop_its_axis(size, split):
    text = f"(float[{size}, 2] x) => (seq(float[]) y) {{ y = SplitToSequence <keepdims = 0> (x, split) }}"
    (parts,) = load(parsed(text, split=split)).run({"x": floats(3, 2)}).values()
    assert_same(parts, [row[None] if split.ndim else row for row in floats(3, 2)])


def test_sizes_that_depend_on_data_flow_on():
    model = parsed(
        """(float[n, m] x) => (float[n, m] y, int64 count) {
            mask = Greater(x, zero)  found = NonZero(mask)  places = Transpose(found)
            picked = GatherND(x, places)  roots = Sqrt(picked)
            y = ScatterND(x, places, roots)  count = Size(roots)
        }""",
        zero=np.float32(0),
    )
    agree_on(
        model, *({"x": x} for x in (floats(3, 4), floats(5, 2) - 9, np.float32([[4, -1]]), floats(6, 6)))
    )
