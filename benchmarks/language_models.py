"""Writes the GGUF files for `language.py`: `python benchmarks/language_models.py FOLDER`.

It needs the gguf package, and llama.cpp's `llama-quantize` on PATH. Two are SmolLM2's published weights.
`wide1b` has Llama 3.2 1B's sizes, which suit the K formats, with seeded weights and SmolLM2's vocabulary.
"""

from __future__ import annotations

import argparse
import json
import subprocess
from pathlib import Path

import gguf
import numpy as np

from tallow.ir.storage_formats import FORMATS
from tallow.llm.checkpoints import open_checkpoint

SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-{}-Instruct"
WIDE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
}
FILES = {"smol135-Q8_0": ("135M", {}), "smol360-Q4_0": ("360M", {}), "wide1b-Q4_K_M": ("135M", WIDE)}
HEAD_SIZE = 64


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    ids, special = saved["model"]["vocab"], {each["id"] for each in saved["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([3 if token in special else 1 for token in range(len(ids))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def _axes(config: dict) -> list[int]:
    return [config["hidden_size"], config["intermediate_size"], config["num_key_value_heads"] * HEAD_SIZE]


def write_float16(path: Path, size: str, changes: dict[str, int]) -> None:
    checkpoint, random = open_checkpoint(SMOLLM2.format(size)), np.random.default_rng(0)
    config = dict(checkpoint.config.values) | changes
    writer, layers = gguf.GGUFWriter(path, "llama"), config["num_hidden_layers"]
    for add, key in [
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ]:
        add(config[key])
    _add_tokenizer(writer, checkpoint.vocabulary)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    widened = dict(zip(_axes(checkpoint.config.values), _axes(config), strict=True))
    for tensor in checkpoint.tensors.values():
        if (name := names.get_name(tensor.name, [".weight"])) is None:
            continue  # A layer beyond the last.
        shape = [widened.get(each, each) for each in tensor.shape]
        if changes:
            values = random.normal(0, 0.02, shape) if len(shape) == 2 else np.ones(shape)
        else:
            values = FORMATS[tensor.format].dequantize(tensor.data)
        if ".attn_q." in name or ".attn_k." in name:  # GGUF's Llama has each rotary pair side by side.
            values = values.reshape(-1, 2, HEAD_SIZE // 2, shape[1]).transpose(0, 2, 1, 3).reshape(shape)
        writer.add_tensor(name, values.astype("f2" if len(shape) == 2 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default=",".join(FILES))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.only.split(","):
        write_float16(whole := arguments.folder / f"{name}.f16", *FILES[name])
        command = ["llama-quantize", whole, arguments.folder / f"{name}.gguf", name.partition("-")[2]]
        subprocess.run(command, check=True, capture_output=True)
        whole.unlink()


if __name__ == "__main__":
    main()
