"""Logits against transformers', for folders, and against the dequantised model's, for GGUF files."""

import json

import gguf
import numpy as np
import pytest
from llm.tiny_models import (
    BLOCK_SIZES,
    ODD_SIZES,
    config_of,
    mean_kl,
    some_tokens,
    weights_of,
    write_folder,
    write_gguf,
)

from tallow import llm
from tallow.formats.gguf import TENSOR_TYPES

TOKENS = some_tokens(75)
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
LLAMA_3["original_max_position_embeddings"] = 64
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 8.0}
CASES = {
    "llama": config_of(**ODD_SIZES),
    "smollm2": config_of(**ODD_SIZES, tie_word_embeddings=True, num_key_value_heads=3),
    "llama 3": config_of(**ODD_SIZES, rope_scaling=LLAMA_3),
    "biases": config_of(**ODD_SIZES, attention_bias=True, mlp_bias=True, num_key_value_heads=6),
    "mistral": config_of("mistral", **ODD_SIZES, sliding_window=21),
    "mistral 0.3": config_of("mistral", **ODD_SIZES, sliding_window=None),
    "qwen2": config_of("qwen2", **ODD_SIZES, sliding_window=7, use_sliding_window=False, max_window_layers=1),
    "qwen2 window": config_of(
        "qwen2", **ODD_SIZES, sliding_window=7, use_sliding_window=True, max_window_layers=1
    ),
    "qwen3": config_of("qwen3", **ODD_SIZES, rope_scaling=YARN),
    "gemma 3": config_of("gemma3_text", **ODD_SIZES, query_pre_attn_scalar=7, rope_scaling=LINEAR),
    "gemma 3 capped": config_of("gemma3_text", **ODD_SIZES, final_logit_softcapping=2.0),
}


def logits_of(path, tokens=TOKENS, **options):
    with llm.load(path, threads=1, **options) as lm:
        return lm.logits(tokens)


def transformers_model(folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def transformers_logits(model, tokens=TOKENS):
    return model(pytest.importorskip("torch").tensor([tokens])).logits[0].detach().numpy()


@pytest.mark.parametrize("name", CASES)
def test_logits_equal_transformers(name, tmp_path):
    model = transformers_model(write_folder(tmp_path / "old", CASES[name]))
    logits = logits_of(tmp_path / "old")
    assert logits.dtype == np.float32
    assert mean_kl(transformers_logits(model), logits) < 1e-5
    if CASES[name].keys() & {"rope_scaling", "sliding_window"}:  # Newer releases write these differently.
        model.save_pretrained(tmp_path / "new", max_shard_size="100KB")
        np.testing.assert_array_equal(logits_of(tmp_path / "new"), logits)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_shards_of_16_bits(dtype, tmp_path):
    folder = write_folder(tmp_path, CASES["smollm2"], dtype=dtype, shards=3)
    assert mean_kl(transformers_logits(transformers_model(folder)), logits_of(folder)) < 1e-5


@pytest.mark.parametrize("saved", ["only the output layer", "both", "both, and they differ"])
def test_tied_weights_however_they_are_saved(saved, tmp_path):
    weights = weights_of(CASES["llama"])
    if "differ" not in saved:
        weights["model.embed_tokens.weight"] = weights["lm_head.weight"].copy()
    expected = logits_of(write_folder(tmp_path / "untied", CASES["llama"], weights))
    if "only" in saved:
        del weights["model.embed_tokens.weight"]
    tied = write_folder(tmp_path / "tied", CASES["llama"] | {"tie_word_embeddings": True}, weights)
    np.testing.assert_array_equal(logits_of(tied), expected)


def test_the_text_model_of_a_gemma_with_vision(tmp_path):
    config = CASES["gemma 3"]
    weights = {f"language_model.{key}": values for key, values in weights_of(config).items()}
    weights["vision_tower.vision_model.post_layernorm.weight"] = np.ones(3, np.float32)
    write_folder(tmp_path / "both", config, weights)
    (tmp_path / "both/config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": config}))
    expected = logits_of(write_folder(tmp_path / "text", config))
    np.testing.assert_array_equal(logits_of(tmp_path / "both"), expected)


def divergence_of_gguf(tmp_path, config, kind="F32", edit=None):
    weights = write_gguf(tmp_path / "m.gguf", config, kind, edit=edit)
    expected = logits_of(write_folder(tmp_path / "dequantised", config, weights))
    return mean_kl(expected, logits_of(tmp_path / "m.gguf"))


def scaled(kind, factor, trained=None):
    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(factor)
        if trained:
            writer.add_rope_scaling_orig_ctx_len(trained)

    return edit


def add_llama_3_divisors(writer):
    wavelengths = 2 * np.pi * 5000 ** (np.arange(5) / 5)
    smooth = np.clip((64 / wavelengths - 1) / 3, 0, 1)
    writer.add_tensor("rope_freqs.weight", (1 / ((1 - smooth) / 8 + smooth)).astype(np.float32))


@pytest.mark.parametrize(
    "config, edit",
    [
        (CASES["biases"], None),
        (CASES["llama 3"], add_llama_3_divisors),
        (CASES["qwen2"], None),
        (CASES["qwen3"], scaled("yarn", 4.0, 512)),
        (CASES["gemma 3"] | {"query_pre_attn_scalar": 10}, scaled("linear", 8.0)),
    ],
    ids=["llama", "llama 3", "qwen2", "qwen3", "gemma 3"],
)
def test_gguf_equals_its_folder(config, edit, tmp_path):
    assert divergence_of_gguf(tmp_path, config, edit=edit) < 1e-6


# The kernels' own tests cover every type. Here each costs its kernels' compilation.
QUICK_TYPES = ("F16", "Q8_0", "Q4_0")


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(name, marks=[] if name in QUICK_TYPES else pytest.mark.slow)
        for name, _, _ in TENSOR_TYPES.values()
    ],
)
def test_each_type_is_close_to_its_dequantised_model(kind, tmp_path):
    config = config_of(**BLOCK_SIZES, tie_word_embeddings=True)
    assert divergence_of_gguf(tmp_path, config, kind) < (1e-6 if kind in ("F32", "F16", "BF16") else 1e-2)


def test_a_file_may_mix_types(tmp_path):
    def kind(name):
        return "Q6_K" if "v_proj" in name or "lm_head" in name else "Q8_0" if "up_" in name else "Q4_K"

    assert divergence_of_gguf(tmp_path, config_of("qwen2", **BLOCK_SIZES), kind) < 1e-2


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_quantize_gives_what_the_gguf_package_does(kind, tmp_path):
    def kind_of(name):
        return "F32" if "down" in name else kind.upper() if "layers" in name else "Q8_0"

    config = config_of(intermediate_size=67)  # Which is not whole blocks.
    write_gguf(tmp_path / "m.gguf", config, kind_of)
    logits = logits_of(write_folder(tmp_path / "folder", config), quantize=kind)
    np.testing.assert_array_equal(logits, logits_of(tmp_path / "m.gguf"))
