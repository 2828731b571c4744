import itertools
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet as pq
import pytest
from PIL import Image
from user_files import classifier, cli, photo, text_model

import tallow


def rows(folder="out"):
    table = pq.read_table(folder).to_pylist()
    found = {Path(row.pop("source")).name: row for row in table}
    assert len(found) == len(table)
    return found


def identity(declared):
    return tallow.load(text_model(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}"))


def test_rows_agree_with_onnxruntime(model, photos):
    folder = photos(11, 30, 45)
    (folder / "bad.jpg").write_text("text")
    flags = "--resize 20 --crop 16 --mean .5,.4,.3 --std .2,.3,.4 --part-rows 5 --batch-size 3"
    assert "bad.jpg" in cli("map", model, folder, "-o", "out", *flags.split(), status=3)
    session, found = onnxruntime.InferenceSession(model), rows()
    assert list(found) == [f"{number:03}.png" for number in range(11)]
    for name, row in found.items():
        pixels = np.asarray(Image.open(folder / name).resize((30, 20), Image.Resampling.BILINEAR))[2:18, 7:23]
        x = ((pixels / 255 - [0.5, 0.4, 0.3]) / [0.2, 0.3, 0.4]).transpose(2, 0, 1)[None].astype(np.float32)
        np.testing.assert_allclose(row["y"], session.run(None, {"x": x})[0][0], atol=1e-4)


def test_arrays_of_any_size_and_rank():
    graph = """(float[n, r, c] a, int64[n] b) => (float[n, r, c] source, int64[n] y) {
        source = Neg(a)
        y = Neg(b)
    }"""
    onnx.save(text_model(graph), "m.onnx")
    os.mkdir("in")
    arrays = [np.full(shape, 1.5, np.float32) for shape in [(2, 3), (2, 3), (1, 2, 3), (4, 0), (1, 1)]]
    for number, a in enumerate(arrays):
        np.savez(f"in/{number}.npz", a=a, b=np.full((1,) * (a.ndim - 2), number))
    np.savez("in/wrong.npz", a=arrays[0].astype(np.float64), b=0)
    assert "float64" in cli("map", "m.onnx", "in", "-o", "out", status=3)
    assert list(rows().values()) == [
        {"source_output": (-a).reshape(a.shape[-2:]).tolist(), "y": -number}
        for number, a in enumerate(arrays)
    ]


def test_resuming_does_what_is_left(model, photos):
    folder, command = photos(9), ["map", model, "in", "-o", "out", "--part-rows", 3]
    cli(*command)
    before, parts = rows(), sorted(Path("out").glob("*.parquet"))
    parts[0].unlink()
    parts[1].write_bytes(parts[1].read_bytes()[:100])
    assert "3 done before" in cli(*command)
    assert rows() == before and sorted(Path("out").glob("*.parquet")) == parts
    (folder / "000a.png").write_bytes((folder / "003.png").read_bytes())
    (folder / "004.png").write_bytes((folder / "008.png").read_bytes())
    assert "8 done before" in cli(*command)
    after = rows()
    assert len(after) == 10
    for name, like in [("000a", "003"), ("004", "008"), ("005", "005")]:
        np.testing.assert_allclose(after[f"{name}.png"]["y"], before[f"{like}.png"]["y"], atol=1e-5)


def test_another_model_or_other_flags_are_noticed(model, photos):
    command = ["map", model, photos(3), "-o", "out"]
    cli(*command)
    before = rows()
    assert "resize was null and is now 8" in cli(*command, "--resize", 8, status=1)
    assert "`tallow map`" in cli("upscale", "in", "-o", "out", status=1)
    onnx.save(classifier(seed=1), model)
    assert "model was" in cli(*command, status=1) and rows() == before
    cli(*command, "--overwrite")
    assert rows().keys() == before.keys() and rows() != before


def test_overwrite_drops_the_rows_of_files_that_are_gone(model, photos):
    folder, flags = photos(5), ["-o", "out", "--part-rows", 2]
    cli("map", model, folder, *flags)
    before = rows()
    for name in ("001.png", "004.png"):
        (folder / name).unlink()
    assert "keeping 2 rows of files that are gone" in cli("map", model, folder, *flags) and rows() == before
    printed = cli("map", model, folder / "000.png", folder / "002.png", *flags, "--overwrite")
    assert "keeping 1 row from the inputs of earlier runs" in printed and "gone" not in printed
    assert rows() == {name: before[name] for name in ("000.png", "002.png", "003.png")}


def test_map_streams_in_order_from_a_buffer_that_is_reused():
    pulled = []

    def samples():
        buffer = np.zeros(3, np.float32)
        for number in itertools.count():
            pulled.append(number)
            buffer[:] = number
            yield buffer

    for number, result in zip(range(100), identity("float[n, 3]").map(samples(), batch_size=4), strict=False):
        assert result["y"].tolist() == [number] * 3 and len(pulled) <= number + 12


def test_a_small_batch_size_holds_for_a_fixed_batch(monkeypatch):
    model, seen, run = identity("float[3]"), [], tallow.Model.run
    monkeypatch.setattr(
        tallow.Model, "run", lambda m, feeds, o: seen.append([*feeds["x"]]) or run(m, feeds, o)
    )
    assert [result["y"] for result in model.map(np.float32([1, 2]), batch_size=1)] == [1, 2]
    assert seen == [[1, 1, 1], [2, 2, 2]]


def test_map_warns_once_of_options_that_do_nothing():
    with pytest.warns(UserWarning) as caught:
        list(identity("float[1, 3]").map(np.zeros((3, 3), np.float32), batch_size=4, std=(1, 2, 3)))
    assert [str(each.message).partition(":")[0] for each in caught] == [
        "map ignores batch_size",
        "map ignores std",
    ]


@pytest.mark.filterwarnings("ignore:map ignores batch_size")
@pytest.mark.parametrize("batch, sizes", [("n", [1, 4, 4, 4, 2]), ("1", [1] * 10), ("3", [3] * 6)])
def test_samples_are_batched_as_the_model_allows(batch, sizes, monkeypatch):
    model, seen, run = identity(f"float[{batch}, 2]"), [], tallow.Model.run
    monkeypatch.setattr(
        tallow.Model, "run", lambda m, feeds, o: seen.append(len(feeds["x"])) or run(m, feeds, o)
    )
    samples = np.arange(20, dtype=np.float32).reshape(10, 2)
    np.testing.assert_array_equal([result["y"] for result in model.map(samples, batch_size=4)], samples)
    assert seen == sizes  # The first two calls of a batched run are the trial.


@pytest.mark.parametrize(
    "body, expected",
    [
        ("y = Softmax <axis = 0> (x)", lambda x: np.ones(3)),
        ("m = ReduceMax(x)  y = Div(x, m)", lambda x: x / x.max()),
        ("m = ReduceMin(x)  y = Sub(x, m)", lambda x: x - x.min()),
        ("y = ReduceMean <axes = [0], keepdims = 0> (x)", lambda x: x),
        ("y = Transpose(x)", lambda x: x[:, None]),
        ("a = NonZero(x)  b = Transpose(a)  y = Cast <to = 1> (b)", lambda x: np.argwhere(x[None])),
    ],
)
@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.filterwarnings("ignore:map ignores batch_size")
def test_models_that_mix_the_batch_get_one_sample_at_a_time(body, expected, batch_size):
    samples = np.array([[1, 2, 4], [0, 0, 3], [5, 0, 1], [1, 1, 2]], np.float32)
    model = tallow.load(text_model(f"(float[n, 3] x) => (float[a, b] y) {{ {body} }}"))
    for sample, result in zip(samples, model.map(samples, batch_size=batch_size), strict=True):
        np.testing.assert_allclose(result["y"], expected(sample), rtol=1e-6, strict=False)
        assert result["y"].shape == expected(sample).shape


def test_errors_come_in_their_place():
    table = np.arange(4, dtype=np.float32)
    model = tallow.load(text_model("(int64[n] x) => (float[n] y) { y = Gather(table, x) }", table=table))
    items = [np.array(1), np.array(9), "missing.npy", np.array(3), np.array([2, 2])]
    results = list(model.map(items, return_errors=True))
    assert [isinstance(result, tallow.TallowError) for result in results] == [False, True, True, False, False]
    assert results[3]["y"] == 3 and results[4]["y"].tolist() == [2, 2]

    def failing():
        yield np.array(2)
        raise KeyError("mine")

    for source, error in ((items, tallow.TallowError), (failing(), KeyError)):
        results = model.map(source)
        assert next(results)["y"] > 0
        with pytest.raises(error):
            next(results)


def test_pictures_take_the_form_that_the_model_declares():
    pixels = photo(6, 8)
    image = Image.fromarray(pixels)

    def seen(declared, picture=image, **options):
        return next(identity(declared).map([picture], **options))["y"]

    np.testing.assert_array_equal(seen("uint8[n, h, w, 3]"), pixels)
    np.testing.assert_array_equal(seen("uint8[n, a, b, c]", layout="nhwc", bgr=True), pixels[..., ::-1])
    np.testing.assert_allclose(seen("float[n, 1, h, w]")[0] * 255, image.convert("L"), atol=0.51)
    assert seen("float[1, 3, 4, 5]").shape == seen("float[n, 3, h, w]", resize=(5, 4)).shape == (3, 4, 5)
    assert (seen("float[n, 3, h, w]", Image.new("RGBA", (4, 4)), resize=2) == 1).all()
    deep = Image.fromarray(np.full((4, 4), 1000, np.uint16))
    np.testing.assert_allclose(seen("float[n, 3, h, w]", deep, resize=3), 1000 / 65535, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"std": 0}, {"mean": (1, 2)}, {"crop": -1}, {"size": 3}, {"outputs": ["z"]}],
    ids=str,
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(tallow.InputError, match=next(iter(options)).removesuffix("s")):
        identity("float[n, 3]").map([], **options)
