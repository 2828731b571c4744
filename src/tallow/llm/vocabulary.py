"""What a model's files say about its tokens, whichever format they have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tallow.errors import ModelError, TallowError

SPACE = "▁"  # SentencePiece's.

# Files often name only the end of a document, though a chat's turns end with one of these.
_ENDS = {
    "<end_of_turn>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
}
TURN_MARKS = frozenset((*_ENDS, "<start_of_turn>", "<|im_start|>"))  # Special, whatever a file says.

Encoder = Callable[[Sequence[str]], list[list[int]]]


class Special(NamedTuple):
    """A token that gives a prompt its structure, and that no text becomes."""

    text: str
    lstrip: bool = False  # Whether it swallows the white space on its left.
    rstrip: bool = False


class Vocabulary(NamedTuple):
    size: int
    spelling: Callable[[int], str | None]
    is_byte_level: bool  # Spellings have a letter for each byte. If not, they are SentencePiece's.
    added: Collection[int]  # These are spelled as plain text.
    specials: Mapping[int, Special]
    starts: list[int]  # What goes before a text prompt.
    ends: frozenset[int]
    adds_space: bool  # Before a text's first word.
    make_encoder: Callable[[], Encoder]
    template: str | None
    template_tokens: dict[str, str]  # bos_token and so on.


def looks_special(text: str) -> bool:
    """Some models' files don't flag the added tokens that mark their turns."""
    is_barred = text.startswith(("<|", "<\N{FULLWIDTH VERTICAL LINE}")) and text.endswith(">")
    return is_barred or text in TURN_MARKS


def ends_among(specials: Mapping[int, Special]) -> set[int]:
    return {token for token, special in specials.items() if special.text in _ENDS}


def damaged(cause: str) -> ModelError:
    return ModelError(
        f"the model's tokenizer is damaged: {cause}", remedy="download or convert the model again"
    )


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except (TallowError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # `tokenizers` raises a bare Exception, or a panic that is not even one.
        raise damaged(f"{error!s:.200}") from error
