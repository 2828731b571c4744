import array
import collections

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_models import classifier, declared, image, lookup, model_of, sum_and_product

import tallow

A = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module")
def pair():
    return tallow.load(sum_and_product(), threads=1)


@pytest.fixture(scope="module")
def net():
    return tallow.load(classifier(), threads=1)


class HasArray:
    def __array__(self, dtype=None, copy=None):
        return A


class HasDlpack:
    __dlpack__, __dlpack_device__ = A.__dlpack__, A.__dlpack_device__


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


FORMS = {
    "list": A.tolist(),
    "list of ints": A.astype(int).tolist(),
    "list of rows": list(A),
    "fortran": np.asfortranarray(A),
    "strided": np.repeat(A, 2, 1)[:, ::2],
    "reversed": A[::-1].copy()[::-1],
    "read-only": read_only(A),
    "unaligned": np.frombuffer(b"\0" + A.tobytes(), np.float32, offset=1).reshape(4, 3),
    "big-endian": A.astype(">f4"),
    "subclass": A.view(np.recarray),
    "buffer": memoryview(A),
    "__array__": HasArray(),
    "__dlpack__": HasDlpack(),
}


@pytest.mark.parametrize("form", FORMS)
def test_anything_array_like_is_taken(pair, form):
    for feeds in ({"a": A, "b": A}, {"a": FORMS[form], "b": A}, {"a": FORMS[form], "b": A}):
        assert_array_equal(pair.run(feeds)["product"], A * A)
        assert_array_equal(pair.submit(feeds).result()["sum"], A + A)


def test_torch_tensors_are_taken_and_filled(pair):
    torch = pytest.importorskip("torch")
    x, out = torch.tensor(A.T.copy(), requires_grad=True).T, torch.empty(4, 3)
    assert pair.run({"a": x, "b": x}, ["sum"], out={"sum": out})["sum"] is out
    assert_array_equal(out.numpy(), A + A)
    with pytest.raises(tallow.InputError, match="on the CPU"):
        pair.run({"a": x.to("meta"), "b": x})


def test_any_mapping_in_any_order_is_taken(pair):
    feeds = collections.ChainMap({"b": A}, {"a": np.broadcast_to(np.float32(2), (4, 3))})
    assert_array_equal(pair.run(feeds)["product"], 2 * A)


def test_empty_arrays_give_empty_results(pair, net):
    assert pair.run({"a": A[:0], "b": A[:0]})["sum"].shape == (0, 3)
    assert net.run({"x": image(0)})["y"].shape == (0, 5)
    assert net.submit({"x": image(0)}).result()["y"].shape == (0, 5)


BAD_FEEDS = [
    (image(), tallow.InputError, r"are a ndarray.*\{'x': array\}"),
    (None, tallow.InputError, "are a NoneType"),
    ({}, tallow.InputError, r"missing 'x'.*float32\[n, 3, h, w\]"),
    ({"input": image()}, tallow.InputError, "no input called 'input'.*inputs are 'x'"),
    ({"x": image(), 0: image()}, tallow.InputError, "no input called 0"),
    ({"x": None}, tallow.InputError, "'x' is None"),
    ({"x": "cat.png"}, tallow.InputError, "does not convert"),
    ({"x": [[1.0], [2.0, 3.0]]}, tallow.InputError, "does not convert"),
    ({"x": object()}, tallow.InputError, "is object"),
    ({"x": image().astype(np.float64)}, tallow.InputError, r"is float64.*astype\('float32'\)"),
    ({"x": image().view(np.int32)}, tallow.InputError, "is int32"),
    ({"x": image()[0]}, tallow.ShapeError, r"\[3, 8, 8\].*x\[None\]"),
    ({"x": image()[None]}, tallow.ShapeError, "rank 4"),
    ({"x": image().transpose(0, 2, 3, 1)}, tallow.ShapeError, "channels first"),
    ({"x": image()[:, :1]}, tallow.ShapeError, r"\[1, 1, 8, 8\].*float32\[n, 3, h, w\]"),
    ({"x": image(1, 4, 9)}, tallow.ShapeError, "Conv_c.*(small|large)"),
    ({"x": image(1, 0, 9)}, tallow.ShapeError, "Conv_a"),
]


@pytest.mark.parametrize("feeds, error, message", BAD_FEEDS)
def test_bad_feeds_name_the_cause_and_leave_the_model_usable(net, feeds, error, message):
    good = net.run({"x": image()})["y"]
    for call in (net.run, lambda feeds: net.submit(feeds).result()):
        with pytest.raises(error, match="(?s)" + message) as raised:
            call(feeds)
        assert raised.value.remedy
    assert_array_equal(net.run({"x": image()})["y"], good)


def test_inputs_that_disagree_are_refused(pair):
    with pytest.raises(tallow.ShapeError, match="Add_sum"):
        pair.run({"a": A, "b": A[:3]})


def test_an_input_too_large_for_the_machine_is_refused(net):
    with pytest.raises(tallow.TallowError, match="smaller"):
        net.run({"x": np.broadcast_to(np.float32(1), (1 << 10, 3, 1 << 20, 1 << 20))})


def test_indices_are_checked_on_every_call():
    model = tallow.load(lookup(), threads=1)
    assert model.run({"ids": [3, -1]})["rows"].tolist() == [[6, 7], [18, 19]]
    assert model.run({"ids": array.array("q", [0, 1])})["rows"].tolist() == [[0, 1], [2, 3]]
    for bad in (10, -11, 1 << 62):
        with pytest.raises(tallow.InputError, match=f"Gather_rows.*index {bad} "):
            model.run({"ids": np.array([0, bad])})
    for bad in ([0.5], [1 << 70], ["1"]):
        with pytest.raises(tallow.InputError, match="does not convert"):
            model.run({"ids": bad})


def test_a_default_can_be_overridden_for_one_call():
    inputs = [declared("x", [2]), declared("bias", [2])]
    proto = model_of([("Add", "x bias", "y", {})], inputs, [declared("y", [2])], bias=np.ones(2, np.float32))
    model, x = tallow.load(proto, threads=1), np.zeros(2, np.float32)
    assert [info.name for info in model.inputs] == ["x"]
    for feeds, y in [
        ({"x": x}, 1),
        ({"x": x, "bias": x + 5}, 5),
        ({"x": x}, 1),
        ({"x": x, "bias": x + 6}, 6),
    ]:
        assert model.run(feeds)["y"].tolist() == [y, y]
