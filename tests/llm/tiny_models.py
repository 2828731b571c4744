"""Seeded language models of every architecture, as transformers folders and as GGUF files."""

import json

import gguf
import ml_dtypes
import numpy as np
from llm.tiny_tokenizer import TEMPLATE, VOCABULARY_SIZE, add_tokenizer, save_tokenizer
from safetensors.numpy import save_file
from stored_weights import random_rows

from tallow.ir.storage_formats import FORMATS

ODD_SIZES = {"hidden_size": 54, "intermediate_size": 67, "head_dim": 10}
BLOCK_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
_GGUF_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def config_of(model_type="llama", **changes):
    """As in config.json."""
    config = {
        "model_type": model_type,
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "tie_word_embeddings": model_type == "gemma3_text",
    }
    if model_type == "gemma3_text":
        config |= {"sliding_window": 19, "sliding_window_pattern": 2, "rope_local_base_freq": 300.0}
        config["query_pre_attn_scalar"] = (config | changes)["head_dim"]
    return config | changes


def weights_of(config, seed=0):
    """float32, and large enough that attention is sharp and every weight shows in the logits."""
    kind, width, inner, size = (
        config[key] for key in ("model_type", "hidden_size", "intermediate_size", "head_dim")
    )
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    matrices = {"self_attn.q": (queries, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
    biased = list(matrices) if kind == "qwen2" else []
    matrices["self_attn.o"] = width, queries
    biased += list(matrices) if config.get("attention_bias") else []
    mlp = {"mlp.gate": (inner, width), "mlp.up": (inner, width), "mlp.down": (width, inner)}
    biased += list(mlp) if config.get("mlp_bias") else []
    for name, shape in (matrices | mlp).items():
        layer[f"{name}_proj.weight"] = shape
        if name in biased:
            layer[f"{name}_proj.bias"] = shape[:1]
    if kind in ("qwen3", "gemma3_text"):
        layer |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    if kind == "gemma3_text":
        layer |= {f"{side}_feedforward_layernorm.weight": (width,) for side in ("pre", "post")}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = config["vocab_size"], width
    rng, weights = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32)
        is_scale = "norm" in name and kind != "gemma3_text"
        weights[name] = values * (1.5 / shape[1] ** 0.5) if len(shape) == 2 else values * 0.2 + is_scale
    return weights


def write_folder(folder, config=None, weights=None, dtype="float32", shards=1, template=TEMPLATE):
    config = config or config_of()
    weights = weights or weights_of(config)
    stored = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, template)
    names = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    names = names if shards > 1 else ["model.safetensors"]
    places = {key: names[index % shards] for index, key in enumerate(weights)}
    for name in names:
        own = {key: values.astype(stored) for key, values in weights.items() if places[key] == name}
        save_file(own, folder / name, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": places})
        )
    return folder


def _encoded(values, kind, seed):
    """The gguf package can't quantise to every type. The others get random blocks of the same spread."""
    type_ = gguf.GGMLQuantizationType[kind]
    try:
        return gguf.quantize(values, type_)
    except NotImplementedError:
        stored = FORMATS[kind.lower()]
        blocks = random_rows(stored, *values.shape, seed)
        factor = values.std() / gguf.dequantize(blocks, type_).std()
        for field in filter(None, (stored.scale, stored.minimum)):
            blocks.reshape(-1, stored.size)[:, field.offset : field.offset + 2].view("f2")[:] *= factor
        return blocks


def write_gguf(path, config=None, kind="F32", template=TEMPLATE, edit=None, **writer_options):
    """Returns the weights as the gguf package dequantises them, in transformers' layout.

    `kind` is the matrices' type, or a function of their names. `edit` is given the writer last.
    """
    config = config or config_of()
    architecture = _GGUF_ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if architecture == "gemma3":
        writer.add_sliding_window(config["sliding_window"])
        writer.add_sliding_window_pattern(config["sliding_window_pattern"])
        writer.add_rope_freq_base_swa(config["rope_local_base_freq"])
    add_tokenizer(writer, template)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, decoded = gguf.get_tensor_name_map(known, config["num_hidden_layers"]), {}
    paired = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for seed, (key, values) in enumerate(weights_of(config).items()):
        own = "F32" if values.ndim == 1 else kind(key) if callable(kind) else kind
        type_, data = gguf.GGMLQuantizationType[own], _encoded(values, own, seed)
        decoded[key] = gguf.dequantize(data, type_)
        if architecture == "llama" and (heads := paired.get(key.split(".")[-2])):
            data = data.reshape(heads, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if architecture == "gemma3" and "norm" in key:
            data = data + 1
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), data, raw_dtype=type_)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


def some_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY_SIZE, count).tolist()


def mean_kl(expected, logits):
    def log_softmax(x):
        x = x.astype(np.float64) - x.max(-1, keepdims=True)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(logits)
    return float((np.exp(p) * (p - q)).sum(-1).mean())
