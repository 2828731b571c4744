"""Text to tokens, and tokens to bytes. No text becomes a special token: only a chat template writes those."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tallow.errors import InputError, ModelError
from tallow.llm import folder_vocabulary, gguf_vocabulary
from tallow.llm.vocabulary import SPACE, Encoder, Vocabulary, reporting_damage
from tallow.support.extras import needs
from tallow.support.forks import cached_property

if TYPE_CHECKING:
    from tallow.llm.chat_template import ChatTemplate

_LETTERS_PER_TOKEN = 8  # More than real text has.
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# Byte-level BPE spells a printable byte as its Latin-1 letter, and the others as the letters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTES = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


class ContextLengthError(InputError):
    """A prompt leaves no room for an answer."""


class Tokenizer:
    """Any number of threads may use it at once. Its encoder and its template are built on first use."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.ends = vocabulary.ends  # The tokens that end an answer.
        self.starts = vocabulary.starts  # Those that go before a text prompt.
        self.adds_space = vocabulary.adds_space
        self._bytes: dict[int, bytes] = {}

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any]) -> Self:
        return cls(gguf_vocabulary.read(metadata))

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        return cls(folder_vocabulary.read(folder))

    @property
    def has_template(self) -> bool:
        return bool(self._vocabulary.template)

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """A text far longer than `limit` tokens is refused before all of it is read."""
        if not isinstance(text, str):
            raise InputError(f"the text is a {type(text).__name__}", remedy="pass a str")
        _check_unicode(text)
        return self._encode([text], [], limit)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. `variables` go to the template."""
        texts, specials = self._template.render(messages, variables or {})
        for at, token in enumerate(specials):
            special = self._vocabulary.specials[token]
            texts[at] = texts[at].rstrip() if special.lstrip else texts[at]
            texts[at + 1] = texts[at + 1].lstrip() if special.rstrip else texts[at + 1]
        return self._encode(texts, specials, limit)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to a text: maybe part of a character, and nothing if it is special."""
        found = self._bytes.get(token)
        if found is None:
            found = self._bytes[token] = self._spelled(token)
        return found

    def token_name(self, token: int) -> str:
        special = self._vocabulary.specials.get(token)
        return special.text if special else self.token_bytes(token).decode(errors="backslashreplace")

    def _spelled(self, token: int) -> bytes:
        vocabulary = self._vocabulary
        # A model's vocabulary is often padded beyond its tokenizer's.
        is_text = token < vocabulary.size and token not in vocabulary.specials
        text = (vocabulary.spelling(token) or "") if is_text else ""
        if not vocabulary.is_byte_level:
            byte = _BYTE_TOKEN.fullmatch(text)
            return bytes.fromhex(byte[1]) if byte else text.replace(SPACE, " ").encode()
        try:
            return text.encode() if token in vocabulary.added else text.translate(_BYTES).encode("latin-1")
        except UnicodeEncodeError:  # It was added, though the file does not say so.
            return text.encode()

    @cached_property
    def _template(self) -> ChatTemplate:
        vocabulary = self._vocabulary
        if not vocabulary.template:
            raise ModelError(
                "the model has no chat template, so it can only continue a text",
                remedy="give it text in place of messages, or load its instruction-tuned version",
            )
        with needs("llm", "a chat template"):
            from tallow.llm.chat_template import ChatTemplate
        specials = {special.text: token for token, special in vocabulary.specials.items() if special.text}
        return ChatTemplate(vocabulary.template, specials, vocabulary.template_tokens)

    @cached_property
    def _encoder(self) -> Encoder:
        with reporting_damage():
            return self._vocabulary.make_encoder()

    def _encode(self, texts: list[str], specials: list[int], limit: int | None) -> list[int]:
        """A special token lies between each two texts."""
        encoder, starts = self._encoder, list(itertools.accumulate(map(len, texts), initial=0))
        with reporting_damage():
            length = _LETTERS_PER_TOKEN * (limit or starts[-1])
            while limit and length < starts[-1]:
                begun = [
                    text[: length - start]
                    for text, start in zip(texts, starts, strict=False)
                    if start < length
                ]
                if sum(map(len, encoder(begun))) > 2 * limit:  # A cut only changes the last few tokens.
                    raise ContextLengthError(
                        f"the prompt has {starts[-1]:,} characters, and the context holds {limit:,} tokens",
                        remedy="shorten it, or load the model with a larger context",
                    )
                length *= 2
            tokens, *others = encoder(texts)
            for special, following in zip(specials, others, strict=True):
                tokens += [special, *following]
        return tokens


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"the text has {text[error.start]!a}, which is half of a character"
        raise InputError(
            cause, remedy="decode its bytes as UTF-8, and don't cut it inside a character"
        ) from None
