"""The text side of one answer: its prompt, and the pieces that its tokens make."""

from __future__ import annotations

import bisect
import codecs
import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tallow.errors import InputError
from tallow.llm.sampling import OptionError, Sampler, Sampling
from tallow.llm.tokenizer import Tokenizer

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
OPTIONS = (*(field.name for field in dataclasses.fields(Sampling)), "stop", "ignore_eos")


class Piece(NamedTuple):
    """One token of an answer. Its text is empty while a character, or what may be a stop string, is open."""

    text: str
    token: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None  # By token, the likeliest first.


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def encode_prompt(
    tokenizer: Tokenizer, prompt: Any, limit: int | None = None, variables: Mapping[str, Any] | None = None
) -> list[int]:
    """`prompt` is text, token ids or chat messages, and `variables` are for the chat template."""
    if is_chat(prompt):
        return tokenizer.encode_chat(prompt, variables, limit)
    if variables:
        raise InputError("chat_template_kwargs is given without messages", remedy="leave it out")
    if isinstance(prompt, str):
        return tokenizer.starts + tokenizer.encode(prompt, limit)
    tokens = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    kinds = set(map(type, tokens)) if isinstance(tokens, list | tuple | range) else {object}
    if bool in kinds or not all(issubclass(kind, numbers.Integral) for kind in kinds):
        raise InputError(
            f"the prompt is {prompt!r:.60}", remedy="pass text, a list of token ids, or a list of messages"
        )
    return list(map(int, tokens))


class Completion:
    """Gives `emit` a piece for each token but the one that ends the answer."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        vocabulary_size: int,
        emit: Callable[[Piece], None],
        options: Mapping[str, Any],
        *,
        is_reply: bool = False,
    ) -> None:
        """A reply starts a text of its own, where any other answer continues its prompt."""
        for name in sorted(options.keys() - set(OPTIONS)):
            raise OptionError(
                f"there is no option {name!r:.60}", remedy=f"use {', '.join(OPTIONS)}", option=name
            )
        given = {name: value for name, value in options.items() if value is not None}
        self._stops, ignores_eos = _checked_stops(given.pop("stop", ())), given.pop("ignore_eos", False)
        if not isinstance(ignores_eos, bool):
            raise OptionError(
                f"ignore_eos is {ignores_eos!r:.60}", remedy="make it a bool", option="ignore_eos"
            )
        if prompt and not 0 <= min(prompt) <= max(prompt) < vocabulary_size:
            cause = f"the prompt has the token {min(prompt) if min(prompt) < 0 else max(prompt)}"
            raise InputError(cause, remedy=f"use ids from 0 to {vocabulary_size - 1:,}")
        self._sampler = Sampler(Sampling(**given), prompt, vocabulary_size)
        self._tokenizer, self._emit = tokenizer, emit
        self._ends = frozenset() if ignores_eos else tokenizer.ends
        self._unfinished = b""  # The start of a character.
        self._drops_space = is_reply and tokenizer.adds_space
        if not is_reply:  # A prompt of token ids may end inside a character.
            self._decode(b"".join(map(tokenizer.token_bytes, prompt[-3:])))
        self._open = ""  # The start of a stop string, perhaps.
        self._held: Piece | None = None  # It gets the open text, if it turns out to be the last.

    def next_token(self, logits: np.ndarray) -> int | None:
        """None ends the answer."""
        token, logprob, top_logprobs = self._sampler.choose(logits)
        if token in self._ends:
            return None
        text = self._decode(self._tokenizer.token_bytes(token))
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        if not self._stops:
            self._emit(Piece(text, token, logprob, top_logprobs))
            return token
        if self._held:
            self._emit(self._held)
        text = self._open + text
        stopped_at = min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)
        end = self._open_from(text) if stopped_at is None else stopped_at
        self._open = text[end:] if stopped_at is None else ""
        self._held = Piece(text[:end], token, logprob, top_logprobs)
        if not self._open:
            self.flush()
        return token if stopped_at is None else None

    def _decode(self, data: bytes) -> str:
        text, used = codecs.utf_8_decode(data := self._unfinished + data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> None:
        """Call it when the answer has ended. Part of a character is dropped."""
        held, self._held = self._held, None
        if held:
            self._emit(held._replace(text=held.text + self._open))

    def _open_from(self, text: str) -> int:
        """Where the longest end of `text` starts that a stop string begins with."""
        for start in range(len(text)):
            after = bisect.bisect_left(self._stops, end := text[start:])
            if after < len(self._stops) and self._stops[after].startswith(end):
                return start
        return len(text)


def _checked_stops(stop: Any) -> Sequence[str]:
    stops = [stop] if isinstance(stop, str) else stop
    is_list = isinstance(stops, list | tuple) and len(stops) <= MAX_STOPS
    if not is_list or not all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_LENGTH for each in stops):
        remedy = f"give a string or up to {MAX_STOPS} of them, each of 1 to {MAX_STOP_LENGTH:,} characters"
        raise OptionError(f"stop is {stop!r:.60}", remedy=remedy, option="stop")
    return sorted(stops)
