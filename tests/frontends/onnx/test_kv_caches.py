"""KV caches in ONNX models: updated in place when shared, and otherwise copied once."""

import numpy as np
import pytest
from onnx import helper

import tallow
import tallow.onnxruntime
from frontends.onnx.models import assert_same, floats, ints, load, on_onnxruntime, on_reference, parsed
from tallow.driver import counters, pool, trace
from tallow.targets.cpu.executor import executable


def with_contrib(model):
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def grouped(dtype="float", attributes=""):
    """The head size is left open in the caches' shapes, as onnxruntime-genai's builder leaves it."""
    angles = floats(64, 8)
    text = f"""({dtype}[b,s,128] qkv, {dtype}[b,2,p,d] pk, {dtype}[b,2,p,d] pv, int32[b] last, int32 total)
        => ({dtype}[b,s,64] y, {dtype}[b,2,t,d] nk, {dtype}[b,2,t,d] nv) {{
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1 {attributes}>(
            qkv, , , pk, pv, last, total, cos, sin) }}"""
    numbers = "f2" if dtype == "float16" else "f4"
    return with_contrib(parsed(text, cos=np.cos(angles).astype(numbers), sin=np.sin(angles).astype(numbers)))


def grouped_feeds(count, lengths, caches):
    qkv = floats(len(lengths), count, 128, seed=max(lengths)).astype(caches[0].dtype)
    last, total = np.int32(lengths) - 1, np.array(max(lengths), np.int32)
    return {"qkv": qkv, "pk": caches[0], "pv": caches[1], "last": last, "total": total}


def steps_of(call):
    spans = []
    with trace.listening(spans.append):
        call()
    return [span.detail for span in spans if isinstance(span.detail, trace.StepReport)]


@pytest.mark.parametrize("attributes", ["", ", local_window_size=3, rotary_interleaved=1"])
@pytest.mark.parametrize(("dtype", "numbers", "tolerance"), [("float", "f4", 1e-5), ("float16", "f2", 5e-3)])
def test_a_shared_buffer_gives_what_a_growing_cache_does(dtype, numbers, tolerance, attributes):
    model = load(grouped(dtype, attributes))
    grown, shared = (
        [np.empty((2, 2, 0, 16), numbers)] * 2,
        [np.full((2, 2, 8, 16), np.nan, numbers) for _ in "kv"],
    )
    for count, lengths in (5, [5, 3]), (1, [6, 4]), (1, [7, 5]), (1, [8, 6]):
        feeds = grouped_feeds(count, lengths, grown)
        expected = on_onnxruntime(grouped(attributes=attributes), {
            name: x.astype("f4") if x.dtype.kind == "f" else x for name, x in feeds.items()
        })  # fmt: skip
        y, *grown = model.run(feeds).values()
        results = model.run(grouped_feeds(count, lengths, shared), out={"nk": shared[0], "nv": shared[1]})
        np.testing.assert_array_equal(results["y"], y)
        for row, length in enumerate(lengths):
            assert_same(y[row, :length].astype("f4"), expected[0][row, :length], tolerance)
            for cache, copy, wanted in zip(shared, grown, expected[1:], strict=True):
                np.testing.assert_array_equal(cache[row, :, :length], copy[row, :, :length])
                assert_same(copy[row, :, :length].astype("f4"), wanted[row, :, :length], tolerance)
        assert results["nk"] is shared[0]
        assert np.isnan(shared[1][:, :, max(lengths) :]).all()


def test_a_roomy_cache_that_is_not_shared_stays_as_it_was():
    model, caches = load(grouped()), [floats(1, 2, 9, 16, seed=seed) for seed in range(2)]
    feeds, before = grouped_feeds(1, [4], caches), caches[0].copy()
    expected = model.run(feeds)
    np.testing.assert_array_equal(caches[0], before)
    assert not expected["nk"][:, :, 4:].any()
    crossed = model.run(feeds, out={"nk": caches[1], "nv": caches[0]})
    assert_same(list(crossed.values()), list(expected.values()), 0)


def test_one_array_for_both_caches_is_read_before_it_is_written():
    model, cache = load(grouped()), floats(1, 2, 9, 16)
    feeds = grouped_feeds(1, [4], [cache, cache])
    expected = model.run(feeds)
    assert_same(list(model.run(feeds, out={"nk": cache}).values()), list(expected.values()), 0)


@pytest.mark.parametrize("last", [9, -3])
def test_a_length_outside_a_shared_buffer_is_refused(last):
    caches = [np.zeros((1, 2, 9, 16), "f4") for _ in "kv"]
    feeds = grouped_feeds(1, [4], caches) | {"last": np.int32([last])}
    with pytest.raises(tallow.InputError, match="out of range"):
        load(grouped()).run(feeds, out={"nk": caches[0], "nv": caches[1]})
    assert not np.any(caches)


def test_io_binding_by_address_copies_no_cache_and_plans_once():
    options = tallow.onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = tallow.onnxruntime.InferenceSession(grouped().SerializeToString(), options)
    binding, caches = session.io_binding(), [np.zeros((1, 2, 4096, 16), "f4") for _ in "kv"]
    binding.bind_output("y")
    for name, cache in zip("kv", caches, strict=True):
        binding.bind_input(f"p{name}", "cpu", 0, np.float32, cache.shape, cache.ctypes.data)
        binding.bind_output(f"n{name}", "cpu", 0, np.float32, cache.shape, cache.ctypes.data)
    plans = []
    for length in range(1, 5):
        for name, x in grouped_feeds(1, [length], caches).items():
            if name not in ("pk", "pv"):
                binding.bind_cpu_input(name, x)
        steps = steps_of(lambda: session.run_with_iobinding(binding))
        assert sum(step.traffic for step in steps) < caches[0].nbytes / 10
        assert np.count_nonzero(caches[1].any((0, 1, 3))) == length
        plans.append(counters.stats().plans)
    assert len(set(plans)) == 1


def static_cache(dtype, limits, attributes=""):
    text = f"""({dtype}[b,4,s,8] q, {dtype}[b,2,s,8] k, {dtype}[b,2,s,8] v, {dtype}[b,2,c,8] pk,
        {dtype}[b,2,c,8] pv, int64[b] at, {limits[0]} limit)
        => ({dtype}[b,4,s,8] y, {dtype}[b,2,c,8] nk, {dtype}[b,2,c,8] nv) {{
        nk = TensorScatter(pk, k, at)
        nv = TensorScatter(pv, v, at)
        y = Attention{attributes}(q, nk, nv, {limits[1]}) }}"""
    return parsed(text, 24)


BY_LENGTHS, BY_BOOLS, BY_FLOATS = (
    ("int64[b]", ", , , limit"),
    ("bool[b,1,s,c]", "limit"),
    ("float[b,1,s,c]", "limit"),
)


@pytest.mark.parametrize(
    ("dtype", "limits", "attributes"),
    [
        ("float", BY_LENGTHS, "<is_causal=1>"),
        ("float16", BY_LENGTHS, "<softcap=1.5>"),
        ("float", BY_BOOLS, ""),
        ("float", BY_FLOATS, ""),
    ],
)
def test_a_static_cache_is_written_in_place_and_its_unused_slots_are_not_read(dtype, limits, attributes):
    model, numbers = static_cache(dtype, limits, attributes), "f2" if dtype == "float16" else "f4"
    shapes = {"q": (4, 3), "k": (2, 3), "v": (2, 3), "pk": (2, 300), "pv": (2, 300)}
    feeds = {
        name: floats(2, *shape, 8, seed=i).astype(numbers) for i, (name, shape) in enumerate(shapes.items())
    }
    feeds["at"] = at = ints(270, 2)
    seen = (np.arange(300) <= at[:, None, None, None] + np.arange(3)[:, None]) & (np.arange(300) != 1)
    lowest = np.finfo("f4").min
    feeds["limit"] = {BY_LENGTHS: at + 3, BY_BOOLS: seen, BY_FLOATS: np.where(seen, np.float32(0), lowest)}[
        limits
    ]
    expected = on_reference(model, feeds)
    for row, start in enumerate(at):
        for cache in feeds["pk"], feeds["pv"], *expected[1:]:
            cache[row, :, start + 3 :] = np.nan
    loaded, tolerance = load(model), 5e-3 if numbers == "f2" else 1e-5
    assert_same(list(loaded.run(feeds).values()), expected, tolerance)
    out, results = {"nk": feeds["pk"], "nv": feeds["pv"]}, {}
    steps = steps_of(lambda: results.update(loaded.run(feeds, out=out)))
    assert_same(list(results.values()), expected, tolerance)
    assert max(step.traffic for step in steps if step.algorithm == "copy" or "write" in step.algorithm) < 2000


def test_a_static_caches_mask_of_open_sizes_is_broadcast_where_they_are_one():
    text = """(float[2,4,3,8] q, float[2,2,3,8] k, float[2,2,9,8] past, float[b,h,3,9] mask)
        => (float[2,4,3,8] y) { cache = TensorScatter(past, k)  y = Attention(q, cache, cache, mask) }"""
    model = parsed(text, 24)
    feeds = {"q": floats(2, 4, 3, 8), "k": floats(2, 2, 3, 8, seed=1), "past": floats(2, 2, 9, 8, seed=2)}
    loaded = load(model)
    for sizes in (2, 1), (1, 4), (1, 1):
        feeds["mask"] = floats(*sizes, 3, 9, seed=3)
        assert_same(list(loaded.run(feeds).values()), on_reference(model, feeds))


def test_a_cache_that_is_also_read_as_it_was_is_updated_after_that():
    text = """(int8[2,6] past, int8[2,2] new, int64[2] at) => (int8[2,6] present, int8[2,6] change) {
        present = TensorScatter<axis=1, mode="circular">(past, new, at)
        change = Sub(present, past) }"""
    past = np.ones((2, 6), "i1")
    results = load(parsed(text, 24)).run(
        {"past": past, "new": [[5, 6], [7, 8]], "at": [1, 5]}, out={"present": past}
    )
    assert past.tolist() == [[1, 5, 6, 1, 1, 1], [8, 1, 1, 1, 1, 7]]
    np.testing.assert_array_equal(results["change"], past - 1)


REPEAT = """{x}5 = Unsqueeze(n{x}, two)
    {x}e = Expand({x}5, repeats)
    {x}r = Reshape({x}e, merged)"""


@pytest.mark.parametrize(
    "attention",
    [
        "y = Attention(q, kr, vr)",
        "t = Transpose<perm=[0,1,3,2]>(kr)  s = MatMul(q, t)  w = Softmax(s)  y = MatMul(w, vr)",
    ],
)
def test_a_joined_cache_with_repeated_heads_is_copied_once(attention):
    text = f"""(float[1,6,1,8] q, float[1,2,1,8] k, float[1,2,1,8] v, float[1,2,p,8] pk, float[1,2,p,8] pv)
        => (float[1,6,1,8] y, float[1,2,t,8] nk, float[1,2,t,8] nv) {{
        nk = Concat<axis=2>(pk, k)  {REPEAT.format(x="k")}
        nv = Concat<axis=2>(pv, v)  {REPEAT.format(x="v")}
        {attention} }}"""
    model = parsed(text, 23, two=ints(2), repeats=ints(1, 1, 3, 1, 1), merged=ints(1, 6, -1, 8))
    shapes = {"q": (6, 1), "k": (2, 1), "v": (2, 1), "pk": (2, 99), "pv": (2, 99)}
    feeds = {name: floats(1, *shape, 8, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    loaded, expected = load(model), on_reference(model, feeds)
    assert_same(list(loaded.run(feeds).values()), expected)
    copies = [step.traffic for step in steps_of(lambda: loaded.run(feeds)) if "copy" in step.algorithm]
    assert sum(copies) == 2 * (expected[1].nbytes + expected[2].nbytes)


def test_a_single_key_head_that_is_expanded_over_the_batch_serves_every_query_head():
    text = """(float[2,4,5,8] q, float[1,1,1,5,8] k) => (float[2,4,5,8] y) {
        e = Expand(k, repeats)  kr = Reshape(e, merged)
        t = Transpose<perm=[0,1,3,2]>(kr)  s = MatMul(q, t)  w = Softmax(s)  y = MatMul(w, kr) }"""
    model = parsed(text, repeats=ints(2, 1, 1, 1, 1), merged=ints(2, 1, 5, 8))
    feeds = {"q": floats(2, 4, 5, 8), "k": floats(1, 1, 1, 5, 8, seed=1)}
    assert_same(list(load(model).run(feeds).values()), on_reference(model, feeds))


@pytest.fixture
def small_plans_grow(monkeypatch):
    monkeypatch.setattr(executable, "_MIN_WORDS_TO_GROW", 0)


@pytest.mark.parametrize("is_shared", [False, True])
def test_decoding_rebinds_in_part_and_gives_the_same_bits(is_shared, monkeypatch):
    def decode():
        model, outputs = load(grouped()), []
        caches = [np.zeros((1, 2, 64 * is_shared, 16), "f4") for _ in "kv"]
        for length in *range(1, 60), 59, 1, 2, 3, 4:  # A token is repeated, and then a new text starts.
            out = {"nk": caches[0], "nv": caches[1]} if is_shared else None
            y, *caches = model.run(grouped_feeds(1, [length], caches), out=out).values()
            outputs += [y, caches[0].copy()]
        return outputs

    expected, layouts, lay_out = decode(), [], executable.CpuExecutable._lay_out
    monkeypatch.setattr(executable, "_MIN_WORDS_TO_GROW", 0)
    monkeypatch.setattr(
        executable.CpuExecutable, "_lay_out", lambda *args: layouts.append(1) or lay_out(*args)
    )
    assert_same(decode(), expected, 0)
    assert len(layouts) < 30


GROWING = """(float[n,3] x) => (float[n,n] y, int64[n] steps, float[3] middle) {
    t = Transpose(x)  p = MatMul(x, t)  y = Softmax(p)  s = Shape<end=1>(x)  n = Squeeze(s)
    steps = Range(n, zero, down)  d = Det(y)  m = ReduceMean<keepdims=0>(x, axes)  middle = Add(m, d) }"""


def growing_model():
    return load(parsed(GROWING, zero=np.int64(0), down=np.int64(-1), axes=ints(0)))


@pytest.mark.parametrize("step", [1, 7])
def test_growing_sizes_reach_temporaries_tables_and_host_steps(step, small_plans_grow):
    model, unordered = growing_model(), growing_model()
    sizes = range(1, 40 * step, step)
    expected = {n: unordered.run({"x": floats(n, 3)}) for n in reversed(sizes)}
    for n in sizes:
        assert_same(list(model.run({"x": floats(n, 3)}).values()), list(expected[n].values()), 0)


def test_feeds_are_still_checked_while_sizes_grow(small_plans_grow):
    for bad in (
        {"x": floats(6, 4)},
        {"x": floats(6, 3).astype("f8")},
        {"x": floats(6, 3), "z": ints(1)},
        {"z": floats(6, 3)},
    ):
        model = growing_model()
        for n in range(1, 6):
            model.run({"x": floats(n, 3)})
        with pytest.raises(tallow.InputError):
            model.run(bad)


def test_the_pool_keeps_no_blocks_that_a_cache_has_outgrown(small_plans_grow):
    model = load(
        parsed(
            "(float[n,4096] past, float[1,4096] new) => (float[t,4096] y) { y = Concat<axis=0>(past, new) }"
        )
    )
    cache = floats(1, 4096)
    pool.host_pool.clear()
    for _ in range(200):
        cache = model.run({"past": cache, "new": cache[:1]})["y"]
    assert pool.host_pool.memory().cached <= cache.nbytes
