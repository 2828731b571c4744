"""OpenAI's routes, for a language model."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tallow.errors import ModelError, TallowError
from tallow.llm import engine
from tallow.llm.completion import Completion, Piece, encode_prompt
from tallow.llm.model import LanguageModel
from tallow.llm.sampling import Sampler, Sampling
from tallow.llm.tokenizer import ContextLengthError
from tallow.server import openai_requests
from tallow.server.app import http_error, log, queue_full
from tallow.server.http import HttpError, from_json, json_response, read_body, until_disconnect
from tallow.server.mailbox import Mailbox
from tallow.server.metrics import Metrics
from tallow.server.openai_replies import DONE, Replies, event
from tallow.server.openai_requests import Order

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


class _Answers:
    """A request's choices, on their way. The mailbox has each one's pieces, and then its finished request."""

    def __init__(self, order: Order, replies: Replies) -> None:
        self.order, self.replies = order, replies
        self.mailbox: Mailbox[tuple[int, Piece | engine.Request]] = Mailbox(is_streamed=order.is_streamed)
        self.requests: list[engine.Request] = []
        self.finished = 0

    async def take(self) -> list[tuple[int, Piece | engine.Request]]:
        items = await self.mailbox.take()
        for _, item in items:
            if not isinstance(item, Piece):
                self.finished += 1
                if item.finish not in ("stop", "length"):
                    raise item.error or HttpError(503, "the server is shutting down")
        return items

    def cancel(self) -> None:
        if self.finished < len(self.requests):
            for request in self.requests:
                request.cancel()

    def usage(self) -> dict[str, Any]:
        firsts = self.requests[:: self.order.choices]
        prompt = sum(request.prompt_tokens for request in firsts)
        generated = sum(request.generated_tokens for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
        }


class _Endpoint:
    """Starlette hands the raw connection to an endpoint that is not a function."""

    def __init__(self, service: GenerationService, is_chat: bool) -> None:
        self._service, self._is_chat = service, is_chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.complete(Request(scope, receive), send, self._is_chat)


class GenerationService:
    def __init__(self, name: str, load: Callable[[], LanguageModel], max_queue: int, max_body: int) -> None:
        self._name, self._load, self._max_queue, self._max_body = name, load, max_queue, max_body
        self._created, self._is_loaded = int(time.time()), False
        self.routes = [
            Route("/v1/completions", _Endpoint(self, is_chat=False), methods=["POST"]),
            Route("/v1/chat/completions", _Endpoint(self, is_chat=True), methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._describe_model),
        ]
        metrics = self.metrics = Metrics()
        self._first_token = metrics.histogram(
            "first_token_seconds", "From a request's arrival to its first token"
        )
        self._prompt_tokens = metrics.counter("prompt_tokens_total", "Tokens in prompts")
        self._cached_tokens = metrics.counter("cached_tokens_total", "Those of them that the KV cache held")
        self._generated_tokens = metrics.counter("generated_tokens_total", "Tokens in answers")

    def error_body(self, error: HttpError) -> dict[str, Any]:
        kind = "server_error" if error.status >= 500 else "rate_limit_error" if error.status == 429 else None
        details = {"type": kind or "invalid_request_error", "param": error.parameter, "code": error.code}
        return {"error": {"message": str(error), **details}}

    def load(self) -> None:
        self._model = self._load()
        self._is_loaded, self._tokenizer = True, self._model.tokenizer
        self._model.engine.max_queued = self._max_queue
        stats = self._model.engine.stats
        self.metrics.gauge("requests_queued", "Sequences that wait", lambda: stats().queued)
        self.metrics.gauge("requests_running", "Sequences in the batch", lambda: stats().running)
        self.metrics.gauge("kv_cache_used_tokens", "Tokens that those hold", lambda: stats().used_tokens)
        self.metrics.gauge(
            "kv_cache_tokens", "Tokens that the KV cache has room for", lambda: stats().capacity
        )

    def warm(self) -> None:
        self._tokenizer.encode("")
        Sampler(Sampling(), [], self._model.vocabulary_size)  # The first one loads its kernels.
        try:
            self._tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
        except TallowError as error:
            log.warning("/v1/chat/completions may not work: %s", error.cause)

    def close(self) -> None:
        if self._is_loaded:
            self._model.close()

    def _card(self) -> dict[str, Any]:
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "tallow"}
        return card | {"max_model_len": self._model.max_tokens}

    async def _list_models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _describe_model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) != self._name:
            message = f"the server has the model {self._name!r}, and not {name!r:.100}"
            raise HttpError(404, message, "model", "model_not_found")
        return json_response(self._card())

    async def complete(self, request: Request, send: Send, is_chat: bool) -> None:
        order = openai_requests.read(from_json(await read_body(request, self._max_body)), is_chat)
        answers = _Answers(order, Replies(order, self._name, self._tokenizer))
        with until_disconnect(request, answers.cancel):
            await self._submit(answers)
            if order.is_streamed:
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                last = await self._stream(answers, request, send)
            else:
                response = json_response(await _whole(answers))
        if order.is_streamed:
            await send({"type": "http.response.body", "body": last.encode()})
        else:
            await response(request.scope, request.receive, send)

    async def _submit(self, answers: _Answers) -> None:
        order = answers.order
        try:
            has_text = order.is_chat or any(isinstance(prompt, str) for prompt in order.prompts)
            prompts = await asyncio.to_thread(self._encoded, order) if has_text else order.prompts
            for prompt in prompts:
                for choice in range(order.choices):
                    self._submit_choice(answers, prompt, choice)
        except ContextLengthError as error:
            parameter = "messages" if order.is_chat else "prompt"
            raise HttpError(400, str(error), parameter, "context_length_exceeded") from None
        except ModelError as error:  # Its template is missing or broken.
            raise HttpError(400, str(error)) from None
        except engine.QueueFullError:
            raise queue_full() from None

    def _encoded(self, order: Order) -> list[list[int]]:
        limit = self._model.max_tokens
        return [encode_prompt(self._tokenizer, prompt, limit, order.variables) for prompt in order.prompts]

    def _submit_choice(self, answers: _Answers, prompt: list[int], choice: int) -> None:
        order, mailbox, index = answers.order, answers.mailbox, len(answers.requests)
        options = order.options
        if choice and "seed" in options:  # The first choice has checked it.
            options = options | {"seed": (options["seed"] + choice) % 2**64}

        def emit(piece: Piece) -> None:
            mailbox.put((index, piece))

        def done(request: engine.Request) -> None:
            completion.flush()
            self._count(request)
            mailbox.put((index, request), is_urgent=True)

        size = self._model.vocabulary_size
        completion = Completion(self._tokenizer, prompt, size, emit, options, is_reply=order.is_chat)
        answers.requests.append(
            self._model.engine.submit(prompt, completion.next_token, order.max_tokens, done)
        )

    def _count(self, request: engine.Request) -> None:
        assert request.started_at is not None and request.finished_at is not None
        self.metrics.queue_seconds.add(request.started_at - request.submitted_at)
        self.metrics.compute_seconds.add(request.finished_at - request.started_at)
        if request.first_token_at is not None:
            self._first_token.add(request.first_token_at - request.submitted_at)
            self._prompt_tokens.add(request.prompt_tokens)
            self._cached_tokens.add(request.cached_tokens)
            self._generated_tokens.add(request.generated_tokens)

    async def _stream(self, answers: _Answers, request: Request, send: Send) -> str:
        """Sends all but the last events, which it returns."""
        replies = answers.replies
        events = [replies.opening(index) for index in range(len(answers.requests))]
        while answers.finished < len(answers.requests):
            if text := "".join(events):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            try:
                items = await answers.take()
            except Exception as error:
                return event(self.error_body(http_error(error, request.scope)))
            events = [
                replies.piece(index, item)
                if isinstance(item, Piece)
                else replies.ending(index, item.finish or "")
                for index, item in items
            ]
        return "".join([*events, replies.usage(answers.usage()) if answers.order.streams_usage else "", DONE])


async def _whole(answers: _Answers) -> dict[str, Any]:
    pieces: list[list[Piece]] = [[] for _ in answers.requests]
    while answers.finished < len(answers.requests):
        for index, item in await answers.take():
            if isinstance(item, Piece):
                pieces[index].append(item)
    finishes = [request.finish or "" for request in answers.requests]
    return answers.replies.whole(list(zip(pieces, finishes, strict=True)), answers.usage())
