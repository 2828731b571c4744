"""Encoders take the texts that lie between a prompt's special tokens, and give each one's tokens.

A GGUF file's are merged here, straight from its lists. Turning those into a model of `tokenizers` takes
0.6 s for Llama 3, and 3 s and 300 MB for Gemma.
"""

from __future__ import annotations

import heapq
import itertools
import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tallow.llm.vocabulary import SPACE, Special
from tallow.support.extras import needs


class Splitting(NamedTuple):
    """How a family of models cuts text into the words that BPE merges within."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # A word that is a token is not built from merges.
    composes: bool = False  # To Unicode's form NFC.
    has_bos: bool = False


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
    """Joins the neighbours that make the best-scored piece, for as long as any do."""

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
        self._added = _AddedTokens({text.replace(" ", SPACE): token for text, token in added.items()})

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = []
        for at, text in enumerate(texts):
            # After a special token, a template may write the space that SentencePiece would add.
            is_spaced = self._adds_space and text and not (at and text.startswith(" "))
            spelled = (" " + text if is_spaced else text).replace(" ", SPACE)
            encoded.append(list(self._added.encode(spelled, self._tokens)))
        return encoded

    def _tokens(self, text: str) -> Iterator[int]:
        for symbol in _merged(text, self._rank):
            tokens = (
                [self._pieces[symbol]]
                if symbol in self._pieces
                else [self._fallback[byte] for byte in symbol.encode()]
            )
            yield from (token for token in tokens if token is not None)

    def _rank(self, left: str, right: str) -> float | None:
        token = self._pieces.get(left + right)
        return None if token is None else -self._scores.item(token)


class ByteLevelEncoder:
    """Cuts a text into words, spells their bytes as letters, and applies the earliest merges."""

    def __init__(
        self,
        pieces: Mapping[str, int],
        merges: Sequence[str],
        added: Mapping[str, int],
        splitting: Splitting,
    ) -> None:
        """A merge is two symbols with a space between them."""
        tokenizers = library()
        kinds = tokenizers.pre_tokenizers
        splits = [kinds.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
        self._splitter = kinds.Sequence([*splits, kinds.ByteLevel(add_prefix_space=False, use_regex=False)])
        self._pieces, self._splitting, self._added = pieces, splitting, _AddedTokens(added)
        self._ranks = dict(zip(merges, itertools.count()))

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(self._added.encode(text, self._tokens)) for text in texts]

    def _tokens(self, text: str) -> Iterator[int]:
        known: dict[str, list[int]] = {}
        text = unicodedata.normalize("NFC", text) if self._splitting.composes else text
        for word, _ in self._splitter.pre_tokenize_str(text):
            if word not in known:
                is_whole = self._splitting.takes_whole_words and word in self._pieces
                symbols = [word] if is_whole else _merged(word, self._rank)
                # Some vocabularies lack the bytes that their training text did.
                known[word] = [self._pieces[symbol] for symbol in symbols if symbol in self._pieces]
            yield from known[word]

    def _rank(self, left: str, right: str) -> float | None:
        return self._ranks.get(f"{left} {right}") if left + right in self._pieces else None


class _AddedTokens:
    """They are found in a text first, the longest of those that start at one place."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._lengths: dict[str, list[int]] = {}  # By the first letter.
        for length, letter in sorted({(len(text), text[0]) for text in tokens if text}, reverse=True):
            self._lengths.setdefault(letter, []).append(length)

    def encode(self, text: str, encode_between: Callable[[str], Iterator[int]]) -> Iterator[int]:
        start = 0
        for at, letter in enumerate(text if self._tokens else ""):
            for length in self._lengths.get(letter, ()) if at >= start else ():
                if (found := text[at : at + length]) in self._tokens:
                    yield from encode_between(text[start:at])
                    yield self._tokens[found]
                    start = at + len(found)
                    break
        yield from encode_between(text[start:])


def _merged(text: str, rank_of: Callable[[str, str], float | None]) -> list[str]:
    """Byte-pair encoding. Of the neighbours that have a rank, those with the lowest are joined first."""
    size = len(text)
    # By where a symbol starts: its end, or -1 once it is inside another, and the start of the one before.
    ends, before = list(range(1, size + 1)), list(range(-1, size))
    pairs: list[tuple[float, int, int, int]] = []

    def offer(start: int, middle: int) -> None:
        if start >= 0 and middle < size:
            rank = rank_of(text[start:middle], text[middle : ends[middle]])
            if rank is not None:
                heapq.heappush(pairs, (rank, start, middle, ends[middle]))

    for start in range(size - 1):
        offer(start, start + 1)
    while pairs:
        _, start, middle, end = heapq.heappop(pairs)
        if ends[start] == middle and ends[middle] == end:
            ends[start], ends[middle], before[end] = end, -1, start
            offer(before[start], start)
            offer(start, end)
    return [text[start:end] for start, end in enumerate(ends) if end >= 0]
