"""Opens a GGUF file or a transformers folder. Either way, tensors come under transformers' names."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tallow.driver import snapshots
from tallow.driver.snapshots import BorrowedFile
from tallow.errors import InputError, ModelError
from tallow.formats import gguf, hub, safetensors_files
from tallow.formats.mapped_files import BFLOAT16, MAX_HEADER_BYTES, Malformed, shown
from tallow.llm import config
from tallow.llm.config import Config

MAX_SHARDS = 512
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
_INDEX = "model.safetensors.index.json"
_STANDS_FOR_FOLDER = re.compile(r"config\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_GGUF_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_FLOAT_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_GGUF_LAYER = re.compile(r"blk\.(\d+)\.(\w+)\.(weight|bias)")
_GGUF_PARTS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GGUF_GEMMA_PARTS = _GGUF_PARTS | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GGUF_OUTER = {
    "token_embd.weight": "embed_tokens.weight",
    "output_norm.weight": "norm.weight",
    "output.weight": "lm_head.weight",
}
_WRAPPERS = re.compile(r"^(?:model\.|language_model\.)*")
_NOT_FOR_TEXT = re.compile(r"(?:vision_tower|multi_modal_projector)\.|.*\.inv_freq$")

# The path of the file of that name in a model's folder, or None if it has none.
Finder = Callable[[str], Path | None]


class StoredTensor(NamedTuple):
    name: str  # In the file.
    format: str  # A key of `storage_formats.FORMATS`.
    shape: tuple[int, ...]
    data: np.ndarray  # Bytes in the file, in `shape` but for the last axis.


class Checkpoint(NamedTuple):
    name: str
    config: Config
    tensors: dict[str, StoredTensor]
    files: list[BorrowedFile]
    vocabulary: dict[str, Any] | Path  # GGUF's metadata, or the folder with the tokenizer's files.


def open_checkpoint(source: Any) -> Checkpoint:
    if hub.is_hub_address(source):
        folder = hub.Folder(source)
        if folder.path.suffix == ".gguf":
            name, folder.path = folder.path.name, folder.path.parent
            return _open_gguf(name, folder.find, source)
        return _open_folder(folder.path.name or folder.repo.partition("/")[2], folder.find, source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"the model is a {type(source).__name__}", remedy="give a path, or hf:owner/repo")
    path, label = Path(source), os.fspath(source)
    if path.suffix in (".safetensors", ".json") and path.is_file():
        if not _STANDS_FOR_FOLDER.fullmatch(path.name):
            cause = f"{label!r} is not one of the files that a transformers model is loaded from"
            raise InputError(
                cause, remedy="give a folder with config.json and model.safetensors, or its shards"
            )
        path = path.parent
    if path.is_dir():
        return _open_folder(path.resolve().name, _finder(path), label)
    return _open_gguf(path.name, _finder(path.parent), label)


def _finder(folder: Path) -> Finder:
    return lambda name: (folder / name).absolute() if os.path.isfile(folder / name) else None


def _needed(find: Finder, name: str, label: str, remedy: str) -> Path:
    if (path := find(name)) is None:
        raise ModelError(f"{shown(name)} is missing from {label!r}", remedy=remedy)
    return path


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except gguf.UnknownType as error:
        known = ", ".join(name for name, _, _ in gguf.TENSOR_TYPES.values())
        cause = f"in {str(path)!r}, {error}, which tallow does not read"
        raise ModelError(cause, remedy=f"use a file whose types are among {known}") from None
    except Malformed as error:
        remedy = "check that the download is whole, and is the model and not a Git LFS pointer"
        raise ModelError(f"can't read {str(path)!r}: {error}", remedy=remedy) from None
    except OSError as error:
        cause = f"can't read {str(path)!r}: {error.strerror or error}"
        raise InputError(cause, remedy="check its permissions") from None


def _borrow(path: Path) -> BorrowedFile:
    if path.stat().st_size < 10:
        raise Malformed("it is too short to hold weights")
    return snapshots.borrow(path)


def _open_gguf(name: str, find: Finder, label: str) -> Checkpoint:
    if find(name) is None:
        remedy = "give a GGUF file, a transformers folder, hf:owner/repo or hf:owner/repo/file.gguf"
        raise InputError(f"there is no file or folder {label!r}", remedy=remedy)
    stem, names = name.removesuffix(".gguf"), [name]
    if (shard := _GGUF_SHARD.fullmatch(name)) and 0 < int(shard[3]) <= MAX_SHARDS:
        stem = shard[1]
        names = [f"{stem}-{number + 1:05}-of-{shard[3]}.gguf" for number in range(int(shard[3]))]
    files, parts = [], []
    for each in names:
        with _reading(path := _needed(find, each, label, "put all the shards in one folder")):
            files.append(_borrow(path))
            parts.append(gguf.read(files[-1].data))
        if len(parts) == 1:  # Before the other shards are downloaded.
            settings = config.from_gguf(parts[0].metadata, repr(label))
    renames = _GGUF_GEMMA_PARTS if settings.get("model_type") == "gemma3_text" else _GGUF_PARTS
    tensors = {}
    for key, (kind, shape, data) in (item for part in parts for item in part.tensors.items()):
        own = _GGUF_OUTER.get(key, key)
        if (match := _GGUF_LAYER.fullmatch(key)) and match[2] in renames:
            own = f"layers.{match[1]}.{renames[match[2]]}.{match[3]}"
        tensors[own] = StoredTensor(key, _FLOAT_FORMATS.get(kind, kind.lower()), shape, data)
    settings = settings.with_defaults(tie_word_embeddings="lm_head.weight" not in tensors)
    return Checkpoint(stem, settings, tensors, files, parts[0].metadata)


def _json_object(path: Path) -> dict[str, Any]:
    with _reading(path):
        if path.stat().st_size > MAX_HEADER_BYTES:
            raise Malformed(f"it is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise Malformed(f"it is not JSON ({error})") from None
        if not isinstance(values, dict):
            raise Malformed("it does not hold a JSON object")
    return values


def _shard_names(index: Path) -> list[str]:
    places = _json_object(index).get("weight_map")
    with _reading(index):
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise Malformed("its weight_map does not list files")
        if len(names := sorted(set(places.values()))) > MAX_SHARDS:
            raise Malformed(f"it lists {len(names):,} shards, and the limit is {MAX_SHARDS:,}")
        for name in names:
            if not re.fullmatch(r"[^/\\:\0]{1,200}\.safetensors", name):
                raise Malformed(f"{shown(name)} is not a safetensors file in the model's folder")
    return names


def _open_folder(name: str, find: Finder, label: str) -> Checkpoint:
    described = _needed(
        find, "config.json", label, "check that it is a transformers folder, or name a .gguf file in it"
    )
    settings = config.from_transformers(_json_object(described), f"the config.json of {label!r}")
    for each in TOKENIZER_FILES:
        find(each)  # From the hub, this downloads it.
    whole = find("model.safetensors")
    if whole is None:
        remedy = "tallow reads safetensors only: save the model again with save_pretrained"
        names = _shard_names(find(_INDEX) or _needed(find, "model.safetensors", label, remedy))
    paths = [whole] if whole else [_needed(find, each, label, "download every shard") for each in names]
    files, tensors = [], {}
    for path in paths:
        with _reading(path):
            files.append(_borrow(path))
            for key, array in safetensors_files.read(files[-1].data).arrays.items():
                if not _NOT_FOR_TEXT.match(own := _WRAPPERS.sub("", key)):
                    tensors[own] = _stored(key, array)
    return Checkpoint(name, settings, tensors, files, described.parent)


def _stored(key: str, array: np.ndarray) -> StoredTensor:
    kind = "bfloat16" if array.dtype == BFLOAT16 else array.dtype.name
    if kind not in _FLOAT_FORMATS.values() or not array.ndim:
        raise Malformed(f"{shown(key)} is {kind}{list(array.shape)}, and not a weight of 16 or 32 bits")
    return StoredTensor(key, kind, array.shape, array.view(np.uint8))
