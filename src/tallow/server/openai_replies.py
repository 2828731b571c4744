"""Writes answers as OpenAI does: whole, or as server-sent events."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

from tallow.llm.completion import Piece
from tallow.llm.tokenizer import Tokenizer
from tallow.server.http import to_json
from tallow.server.openai_requests import Order

DONE = "data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity.


def event(content: dict[str, Any]) -> str:
    return f"data: {to_json(content)}\n\n"


class Replies:
    """For one request."""

    def __init__(self, order: Order, model: str, tokenizer: Tokenizer) -> None:
        self._is_chat, self._tokenizer = order.is_chat, tokenizer
        self._has_logprobs = order.options.get("logprobs") is not None
        self._offsets = [0] * (order.choices * len(order.prompts))
        self._head = {
            "id": f"{'chatcmpl' if order.is_chat else 'cmpl'}-{os.urandom(12).hex()}",
            "object": "chat.completion" + ".chunk" * order.is_streamed
            if order.is_chat
            else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        # Only the index and the text differ from token to token, and the rest is written once.
        self._start = event(self._head).removesuffix("}\n\n") + ',"choices":[{"index":'
        self._middle = ',"delta":{"content":' if order.is_chat else ',"text":'
        self._end = "}" * order.is_chat + ',"logprobs":null,"finish_reason":null}]}\n\n'

    def whole(self, answers: Sequence[tuple[list[Piece], str]], usage: dict[str, Any]) -> dict[str, Any]:
        """Each of `answers` is its pieces, and why it ended."""
        choices = []
        for index, (pieces, finish) in enumerate(answers):
            text = "".join(piece.text for piece in pieces)
            content = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
            choices.append(self._choice(index, content, pieces, finish))
        return self._head | {"choices": choices, "usage": usage}

    def opening(self, index: int) -> str:
        return self._chunk(index, {"role": "assistant", "content": ""}) if self._is_chat else ""

    def piece(self, index: int, piece: Piece) -> str:
        if self._has_logprobs:
            return self._chunk(index, {"content": piece.text}, [piece])
        return piece.text and f"{self._start}{index}{self._middle}{to_json(piece.text)}{self._end}"

    def ending(self, index: int, finish: str) -> str:
        return self._chunk(index, {}, finish=finish)

    def usage(self, usage: dict[str, Any]) -> str:
        return event(self._head | {"choices": [], "usage": usage})

    def _chunk(
        self, index: int, delta: dict[str, str], pieces: list[Piece] | None = None, finish: str | None = None
    ) -> str:
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return event(self._head | {"choices": [self._choice(index, content, pieces, finish)]})

    def _choice(
        self, index: int, content: Any, pieces: list[Piece] | None, finish: str | None
    ) -> dict[str, Any]:
        logprobs = self._logprobs(index, pieces) if self._has_logprobs and pieces is not None else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, index: int, pieces: list[Piece]) -> dict[str, Any]:
        chosen = [self._entry(piece.token, piece.logprob or 0.0) for piece in pieces]
        others = [[self._entry(*each) for each in (piece.top_logprobs or {}).items()] for piece in pieces]
        pairs = list(zip(chosen, others, strict=True))
        if self._is_chat:
            return {"content": [entry | {"top_logprobs": top} for entry, top in pairs]}
        offsets = []
        for piece in pieces:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(piece.text)
        return {
            "tokens": [entry["token"] for entry in chosen],
            "token_logprobs": [entry["logprob"] for entry in chosen],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*top, entry)} for entry, top in pairs
            ],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        name, spelled = self._tokenizer.token_name(token), list(self._tokenizer.token_bytes(token))
        return {"token": name, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": spelled}
