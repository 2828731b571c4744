"""Language models, against the CPU."""

import numpy as np
import pytest
from llm.test_architectures import CASES
from llm.tiny_models import BLOCK_SIZES, config_of, mean_kl, some_tokens, write_folder, write_gguf

import tallow
from tallow import llm
from tallow.formats.gguf import TENSOR_TYPES
from targets.gpu.checks import reported_steps

TOKENS = some_tokens(41)


def each(names, quick):
    return [pytest.param(name, marks=[] if name == quick else pytest.mark.slow) for name in names]


def logits_on(device, path):
    with llm.load(path, device, threads=1, context=64) as lm, reported_steps() as steps:
        logits = lm.logits(TOKENS)
    assert {step.device for step in steps} == {tallow.device(device).name}
    return logits


@pytest.mark.parametrize("name", each(CASES, "gemma 3"))
def test_every_architecture(gpu, name, tmp_path):
    folder = write_folder(tmp_path, CASES[name])
    assert mean_kl(logits_on("cpu", folder), logits_on(gpu, folder)) < 1e-5


@pytest.mark.parametrize("kind", each([name for name, _, _ in TENSOR_TYPES.values()], None))
def test_every_type(gpu, kind, tmp_path):
    config = config_of(**BLOCK_SIZES, tie_word_embeddings=True)
    weights = write_gguf(tmp_path / "m.gguf", config, kind)
    expected = logits_on("cpu", write_folder(tmp_path / "dequantised", config, weights))
    assert mean_kl(expected, logits_on(gpu, tmp_path / "m.gguf")) < 1e-5


def test_a_token_is_one_submission_and_builds_and_keeps_nothing(gpu, tmp_path):
    folder = write_folder(tmp_path, CASES["gemma 3"])
    with llm.load(folder, threads=1) as lm:
        expected = [piece.token for piece in lm.generate(TOKENS[:5], max_tokens=8, temperature=0)]
    with llm.load(folder, gpu, threads=1, context=256) as lm:
        assert [piece.token for piece in lm.generate(TOKENS[:5], max_tokens=8, temperature=0)] == expected
        before = tallow.stats().kernels_compiled, gpu.memory().active, gpu.session.stream.submissions
        pieces = list(lm.generate(TOKENS[5:10], max_tokens=200, temperature=0, logit_bias={100: 100}))
        after = tallow.stats().kernels_compiled, gpu.memory().active, gpu.session.stream.submissions
    assert len(pieces) == 200
    assert np.subtract(after, before).tolist() == [0, 0, 200]
