"""Reads a transformers folder's tokenizer.json, and the files that go with it."""

from __future__ import annotations

import json
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

from tallow.errors import ModelError
from tallow.llm.encoders import LibraryEncoder, library
from tallow.llm.vocabulary import SPACE, Special, Vocabulary, ends_among, looks_special, reporting_damage

_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token")


def read(folder: Path) -> Vocabulary:
    if not (folder / "tokenizer.json").is_file():
        raise ModelError(
            f"{str(folder)!r} has no tokenizer.json",
            remedy="write one: transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)",
        )
    with reporting_damage():
        encoder = library().Tokenizer.from_buffer(
            (folder / "tokenizer.json").read_bytes().removeprefix(BOM_UTF8)
        )
        return _vocabulary(folder, encoder)


def _vocabulary(folder: Path, encoder: Any) -> Vocabulary:
    encoder.no_padding()
    encoder.no_truncation()
    config = _settings(folder / "special_tokens_map.json") | _settings(folder / "tokenizer_config.json")
    named = {name: _text(config[name]) for name in _NAMED if config.get(name)}
    for token, entry in sorted(
        (int(key), entry) for key, entry in (config.get("added_tokens_decoder") or {}).items()
    ):
        if token == encoder.get_vocab_size() and encoder.token_to_id(entry["content"]) is None:
            encoder.add_tokens([library().AddedToken(**entry)])
    flagged = {*named.values(), *map(_text, config.get("additional_special_tokens") or ())}
    added = encoder.get_added_tokens_decoder()
    specials = {
        token: Special(text) for text in flagged if (token := encoder.token_to_id(text)) is not None
    } | {
        token: Special(each.content, each.lstrip, each.rstrip)
        for token, each in added.items()
        if each.special or each.content in flagged or looks_special(each.content)
    }
    ends = {encoder.token_to_id(named.get("eos_token", "")), *ends_among(specials)}
    for name in ("config.json", "generation_config.json"):
        listed = _settings(folder / name).get("eos_token_id")
        ends.update(listed if isinstance(listed, list) else [listed])
    framed = encoder.encode("a", add_special_tokens=True)
    decoders = json.loads(encoder.decoder.__getstate__()) if encoder.decoder else {}
    is_byte_level = any(each.get("type") == "ByteLevel" for each in decoders.get("decoders", [decoders]))
    first_word = framed.special_tokens_mask.index(0) if 0 in framed.special_tokens_mask else 0
    return Vocabulary(
        size=max([encoder.get_vocab_size(), *(token + 1 for token in added)]),
        spelling=encoder.id_to_token,
        is_byte_level=is_byte_level,
        added=added.keys() - specials.keys(),
        specials=specials,
        starts=framed.ids[:first_word],
        ends=frozenset(token for token in ends if isinstance(token, int)),
        adds_space=not is_byte_level and "".join(framed.tokens[first_word:]).startswith(SPACE),
        make_encoder=lambda: LibraryEncoder(encoder, specials),
        template=_template(folder, config.get("chat_template")),
        template_tokens=named,
    )


def _settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        cause = f"{str(path)!r} is not a JSON object: {error}"
        raise ModelError(cause, remedy="download the model again") from error


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _template(folder: Path, configured: Any) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8-sig")
    configured = configured or _settings(folder / "chat_template.json").get("chat_template")
    if isinstance(configured, list):
        configured = {each["name"]: each["template"] for each in configured}.get("default")
    return configured if isinstance(configured, str) else None
