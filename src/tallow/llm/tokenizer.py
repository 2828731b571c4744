"""Text to tokens, and tokens to bytes. No text becomes a special token: only a chat template writes those."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tallow.errors import InputError, ModelError
from tallow.llm import folder_vocabulary, gguf_vocabulary
from tallow.llm.vocabulary import SPACE, Vocabulary, reporting_damage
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

    def warm(self) -> None:
        self.encode("")
        if self.has_template:
            _ = self._template

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """A text far longer than `limit` tokens is refused before all of it is read."""
        if not isinstance(text, str):
            raise InputError(f"the text is a {type(text).__name__}", remedy="pass a str")
        check_unicode(text)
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
        letters = text.translate(_BYTES)
        is_plain = token in vocabulary.added or max(letters, default="") > "\xff"
        return text.encode() if is_plain else letters.encode("latin-1")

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
    def _encoder(self) -> tuple[Any, str, int]:
        """With a token that no one can spell, and its id. It stands for each special token, so that what
        follows one is encoded as it is there, and not as the start of a text."""
        with needs("llm", "a tokenizer"):
            from tokenizers import AddedToken
        with reporting_damage():
            encoder, gap = self._vocabulary.encoder(), secrets.token_hex(16)
            unflagged = [
                AddedToken(added.content, special=True, normalized=False)
                for token, added in encoder.get_added_tokens_decoder().items()
                if token in self._vocabulary.specials and not added.special
            ]
            encoder.add_tokens([*unflagged, AddedToken(gap, normalized=False)])
            encoder.encode_special_tokens = True  # As text, that is.
            return encoder, gap, encoder.token_to_id(gap)

    def _encode(self, texts: list[str], specials: list[int], limit: int | None) -> list[int]:
        """A special token lies between each two texts."""
        (encoder, gap, gap_token), vocabulary = self._encoder, self._vocabulary
        text = " " * (vocabulary.doubles_space and texts[0].startswith(" ")) + gap.join(texts)
        with reporting_damage():
            length = len(text) if limit is None else _LETTERS_PER_TOKEN * (limit + len(gap))
            while length < len(text):
                # A cut changes the last few tokens, and may go through a gap.
                if len(encoder.encode(text[:length], add_special_tokens=False)) > 2 * (limit or 0) + len(gap):
                    raise ContextLengthError(
                        f"the prompt has {sum(map(len, texts)):,} characters, which is far more than the "
                        f"context's {limit:,} tokens",
                        remedy="shorten it, or load the model with a larger context",
                    )
                length *= 2
            encoded = encoder.encode(text, add_special_tokens=False).ids
        tokens, waiting = [], iter(specials)
        for token in encoded:
            if token == gap_token:
                tokens.append(next(waiting))
            elif token in vocabulary.specials and token != vocabulary.unknown:
                # Some vocabularies' merges build special tokens. Their letters say the same, as text.
                letters = map(encoder.token_to_id, vocabulary.specials[token].text)
                tokens.extend(letter for letter in letters if letter is not None)
            else:
                tokens.append(token)
        return tokens


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"the text has {text[error.start]!a}, which is half of a character"
        raise InputError(
            cause, remedy="decode its bytes as UTF-8, and don't cut it inside a character"
        ) from None
