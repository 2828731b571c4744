"""Encoders take the texts that lie between a prompt's special tokens, and give each one's tokens."""

from __future__ import annotations

import heapq
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tallow.llm.vocabulary import SPACE, Special
from tallow.support.extras import needs


def library() -> Any:
    with needs("llm", "a tokenizer"):
        import tokenizers

        if not tokenizers.__version__.startswith("0."):
            raise ImportError(
                f"tokenizers is at {tokenizers.__version__}, and tallow needs a version below 1"
            )
    return tokenizers


class LibraryEncoder:
    """A `tokenizers.Tokenizer`, kept from making special tokens."""

    def __init__(self, tokenizer: Any, specials: Mapping[int, Special]) -> None:
        added_token = library().AddedToken
        unflagged = [
            added_token(added.content, special=True, normalized=False)
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if token in specials and not added.special
        ]
        # A token that no one can spell joins the texts, so that only the first is encoded as a beginning.
        self._gap = os.urandom(16).hex()
        tokenizer.add_tokens([*unflagged, added_token(self._gap, normalized=False)])
        tokenizer.encode_special_tokens = True  # As text, that is.
        self._tokenizer, self._gap_token = tokenizer, tokenizer.token_to_id(self._gap)
        unknown = getattr(tokenizer.model, "unk_token", None)
        self._forbidden = {token: each.text for token, each in specials.items() if each.text != unknown}

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        encoded: list[list[int]] = [[]]
        for token in self._tokenizer.encode(self._gap.join(texts), add_special_tokens=False).ids:
            if token == self._gap_token:
                encoded.append([])
            elif token in self._forbidden:
                # Some vocabularies' merges build special tokens. Their letters say the same, as text.
                letters = map(self._tokenizer.token_to_id, self._forbidden[token])
                encoded[-1] += (letter for letter in letters if letter is not None)
            else:
                encoded[-1].append(token)
        return encoded


class SentencePieceEncoder:
    """Joins the neighbours that make the best-scored piece, for as long as any do.

    `tokenizers` would need every split of every piece as a merge: seconds, and 300 MB, for Gemma.
    """

    def __init__(
        self,
        pieces: Mapping[str, int],
        scores: Any,
        added: Mapping[str, int],
        fallback: Sequence[int | None],
        adds_space: bool,
    ) -> None:
        """`fallback` has each byte's token."""
        self._pieces, self._scores, self._fallback, self._adds_space = pieces, scores, fallback, adds_space
        self._added = {text.replace(" ", SPACE): token for text, token in added.items() if text}
        self._lengths: dict[str, list[int]] = {}  # Of the added tokens by their first letter, longest first.
        for length, letter in sorted({(len(text), text[0]) for text in self._added}, reverse=True):
            self._lengths.setdefault(letter, []).append(length)

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = []
        for at, text in enumerate(texts):
            # After a special token, a template writes the space that SentencePiece would add, or leaves it.
            is_spaced = self._adds_space and text and not (at and text.startswith(" "))
            encoded.append(list(self._tokens((" " + text if is_spaced else text).replace(" ", SPACE))))
        return encoded

    def _tokens(self, text: str) -> Iterator[int]:
        start = 0
        for at, letter in enumerate(text):
            for length in self._lengths.get(letter, ()) if at >= start else ():
                if (found := text[at : at + length]) in self._added:
                    yield from self._merged(text[start:at])
                    yield self._added[found]
                    start = at + len(found)
                    break
        yield from self._merged(text[start:])

    def _merged(self, text: str) -> Iterator[int]:
        pieces, score_of, size = self._pieces, self._scores.item, len(text)
        # By where a symbol starts: its end, or -1 once it is inside another, and the start of the one before.
        ends, before = list(range(1, size + 2)), list(range(-1, size))
        pairs: list[tuple[float, int, int, int]] = []

        def offer(start: int, middle: int) -> None:
            if start >= 0 and middle < size and (token := pieces.get(text[start : ends[middle]])) is not None:
                heapq.heappush(pairs, (-score_of(token), start, middle, ends[middle]))

        for start, middle in itertools.pairwise(range(size)):
            offer(start, middle)
        while pairs:
            _, start, middle, end = heapq.heappop(pairs)
            if ends[start] == middle and ends[middle] == end:
                ends[start], ends[middle], before[end] = end, -1, start
                offer(before[start], start)
                offer(start, end)
        for start, end in enumerate(ends[:size]):
            if end >= 0 and (symbol := text[start:end]) in pieces:
                yield pieces[symbol]
            elif end >= 0:
                yield from (token for byte in symbol.encode() if (token := self._fallback[byte]) is not None)
