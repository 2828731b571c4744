"""Exporting needs `pip install transformers` and `pip install --no-deps timm`."""

import importlib.util

import numpy as np
import onnxruntime
import pytest
from skimage import data, transform

import tallow
from real_models.exports import FOLDER, exported
from tallow.targets.cpu.isa import available_isas

pytestmark = pytest.mark.slow
PHOTOS = ["astronaut", "chelsea", "coffee", "rocket"]
GPT2_PROMPT = [464, 3139, 286, 4881, 318]  # "The capital of France is"
WHISPER_PROMPT = [50258, 50259, 50359, 50363]  # Transcribe English without timestamps.


def path_of(name):
    if not (FOLDER / f"{name}.onnx").exists() and not all(
        map(importlib.util.find_spec, ["timm", "transformers"])
    ):
        pytest.skip(__doc__)
    return exported(name)


def oracle(name):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path_of(name), options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def assert_close(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert actual[name].shape == array.shape
        assert np.abs(actual[name] - array).max() <= 1e-4 * np.abs(array).max(), name


def photos(names, height, width):
    pixels = np.stack([transform.resize(getattr(data, name)(), (height, width)) for name in names])
    normalised = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"x": np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)}


@pytest.mark.parametrize("isa", [isa.name for isa in available_isas()])
@pytest.mark.parametrize("name", ["efficientnet", "convnext", "densenet"])
def test_timm_models_at_odd_sizes_and_any_thread_count(name, isa, monkeypatch):
    monkeypatch.setenv("TALLOW_ISA", isa)
    cases = [photos(PHOTOS[:1], 224, 224), photos(PHOTOS[:3], 67, 101), photos(PHOTOS[2:], 129, 47)]
    reference, first = oracle(name), {}
    one, other, _ = reference(cases[1])["logits"]
    assert np.abs(one - other).max() > 0.01 * np.abs(one).max()  # The input matters to these random weights.
    for threads in (1, 2, 3):
        with tallow.load(path_of(name), threads=threads) as model:
            for index, feeds in enumerate(cases):
                actual = model.run(feeds)
                if threads == 1:
                    assert_close(actual, reference(feeds))
                assert actual["logits"].tobytes() == first.setdefault(index, actual["logits"].tobytes())


def test_resnet50_gives_the_same_top_five():
    feeds = photos(PHOTOS, 224, 224)
    actual, expected = tallow.load(path_of("resnet50")).run(feeds), oracle("resnet50")(feeds)
    assert_close(actual, expected)
    ours, theirs = (np.argsort(-each["logits"])[:, :5] for each in (actual, expected))
    assert ours.tolist() == theirs.tolist()
    assert ours[1, 0] in range(281, 286) and ours[2, 0] in (967, 968)  # A cat, and an espresso or its cup.


@pytest.mark.parametrize(
    "name, sizes", [("vit", [(1, 224, 224), (2, 224, 224)]), ("detr", [(1, 300, 451), (2, 193, 127)])]
)
def test_vision_transformers(name, sizes):
    model, reference = tallow.load(path_of(name)), oracle(name)
    for count, height, width in sizes:
        feeds = photos(PHOTOS[1 : 1 + count], height, width)
        assert_close(model.run(feeds), reference(feeds))


def test_gpt2_decodes_with_its_own_cache():
    def decode(run):
        ids = np.array([GPT2_PROMPT, [50256, 50256, *GPT2_PROMPT[:3]]])
        mask = (ids != 50256).astype(np.int64)
        past = {info.name: np.zeros((2, 12, 0, 64), np.float32) for info in model.inputs[3:]}
        for _ in range(12):
            positions = (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :]
            outputs = run({"input_ids": ids, "attention_mask": mask, "position_ids": positions} | past)
            # What the padding attends to is left open, so only real tokens are compared.
            real = {name: outputs[name].swapaxes(1, 2)[mask > 0] for name in list(outputs)[1:]}
            yield {"logits": outputs["logits"][:, -1]} | real
            ids, mask = (
                outputs["logits"][:, -1:].argmax(-1),
                np.pad(mask, [(0, 0), (0, 1)], constant_values=1),
            )
            past = {name: outputs[name.replace("past", "present")] for name in past}

    model, compiled = tallow.load(path_of("gpt2")), []
    for actual, expected in zip(decode(model.run), decode(oracle("gpt2")), strict=True):
        assert_close(actual, expected)
        compiled.append(tallow.stats().kernels_compiled + tallow.stats().kernels_loaded)
    assert compiled[2] == compiled[-1]


def test_whisper():
    noise = np.random.default_rng(0).uniform(-0.7, 0.9, (1, 20, 300))
    feeds = {"features": transform.resize(noise, (1, 80, 3000)).astype(np.float32)}
    audio = tallow.load(path_of("whisper-encoder")).run(feeds)
    expected_audio = oracle("whisper-encoder")(feeds)
    assert_close(audio, expected_audio)
    decoder, reference, ids = (
        tallow.load(path_of("whisper-decoder")),
        oracle("whisper-decoder"),
        WHISPER_PROMPT,
    )
    for _ in range(4):
        feeds = {"input_ids": np.array([ids])}
        actual = decoder.run(feeds | audio)
        assert_close(actual, reference(feeds | expected_audio))
        ids = [*ids, actual["logits"][0, -1].argmax()]
