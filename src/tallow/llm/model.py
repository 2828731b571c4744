"""`llm.load`, and the model that it returns."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tallow.driver import registry, trace
from tallow.driver.device import Device
from tallow.errors import InputError
from tallow.llm.checkpoints import open_checkpoint
from tallow.llm.completion import Completion, Piece, encode_prompt, is_chat
from tallow.llm.decoder import Decoder, require_memory
from tallow.llm.engine import Engine, Request
from tallow.llm.tokenizer import Tokenizer
from tallow.llm.weights import QUANTIZED_FORMATS, reporting, resident_bytes
from tallow.runtime.planned import plan_options
from tallow.support import system
from tallow.support.forks import cached_property

if TYPE_CHECKING:
    from tallow.timing.report import Report

MAX_CONTEXT = 1 << 24
MAX_PARALLEL = 1024


class LanguageModel:
    """What `llm.load` returns. Any number of threads may use it at once, and their steps are batched."""

    def __init__(
        self, name: str, decoder: Decoder, device: Device, vocabulary: dict[str, Any] | Path, seconds: float
    ) -> None:
        self.name, self.device, self.engine = name, device, Engine(decoder)
        self.context = decoder.context  # Tokens, shared by all sequences.
        self.max_tokens = decoder.max_tokens  # Of one sequence, with its prompt.
        self.vocabulary_size = decoder.vocabulary_size
        self._vocabulary, self._load_seconds = vocabulary, seconds

    @cached_property
    def tokenizer(self) -> Tokenizer:
        source = self._vocabulary
        return Tokenizer.from_folder(source) if isinstance(source, Path) else Tokenizer.from_gguf(source)

    def tokenize(self, text: str) -> list[int]:
        """No special tokens are added."""
        return self.tokenizer.encode(text)

    def logits(self, tokens: Iterable[int]) -> np.ndarray:
        """float32 [len(tokens), vocabulary]: after each token, the scores of the next."""
        request = Request(self.engine.checked(tokens), lambda logits: None, 1, None)
        shape = request.prompt_tokens, self.vocabulary_size
        require_memory(f"the logits of {shape[0]:,} tokens", 4 * shape[0] * shape[1], "give fewer tokens")
        request.all_logits, request.reuses_prefix = np.empty(shape, np.float32), False
        self.engine.enqueue(request).wait()
        return request.all_logits

    def generate(self, prompt: Any, max_tokens: int | None = None, **options: Any) -> Iterator[Piece]:
        """Yields the answer to text, token ids or chat messages. Closing the iterator stops the work.

        `options` are those of sampling, such as temperature, top_p, seed and stop.
        """
        pieces: queue.SimpleQueue[Piece | None] = queue.SimpleQueue()
        variables = options.pop("chat_template_kwargs", None)
        tokens = encode_prompt(self.tokenizer, prompt, self.max_tokens, variables)
        completion = Completion(
            self.tokenizer, tokens, self.vocabulary_size, pieces.put, options, is_reply=is_chat(prompt)
        )

        def done(request: Request) -> None:
            try:
                completion.flush()
            finally:
                pieces.put(None)

        return self._stream(self.engine.request(tokens, completion.next_token, max_tokens, done), pieces)

    def _stream(self, request: Request, pieces: queue.SimpleQueue[Piece | None]) -> Iterator[Piece]:
        try:
            self.engine.enqueue(request)
            yield from iter(pieces.get, None)
            request.wait()
        finally:
            request.cancel()

    def explain(self, prompt: Any) -> Report:
        """Says where the time goes in the step that decodes one token after `prompt`."""
        if isinstance(prompt, str) or is_chat(prompt):
            prompt = encode_prompt(self.tokenizer, prompt, self.max_tokens)
        tokens = self.engine.checked(prompt, spare=2)
        request = self.engine.request(tokens, lambda logits: int(logits.argmax()), 2)
        request.reports = []
        self.engine.enqueue(request).wait()
        report = request.reports[-1]
        report.load = self._load_seconds
        return report

    def close(self) -> None:
        """Cancels the requests in progress, and frees the weights and the KV cache."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LanguageModel {self.name!r} with a context of {self.context:,} on {self.device.name}>"


def _check_count(name: str, value: Any, limit: int) -> None:
    if type(value) is not int or not 1 <= value <= limit:
        raise InputError(f"{name} is {value!r}", remedy=f"give a whole number from 1 to {limit:,}")


def load(
    source: Any,
    device: str | Device | None = None,
    threads: int | None = None,
    context: int | None = None,
    *,
    quantize: str | None = None,
    parallel: int = 8,
    progress: Callable[[str, int, int], Any] | None = None,
) -> LanguageModel:
    """Opens a GGUF file or a transformers folder, from a path or `hf:owner/repo[/file]`, ready to run.

    Up to `parallel` sequences run at once, and share a KV cache of `context` tokens.
    `quantize` is "q8_0" or "q4_0", or None to keep the file's types.
    `progress(what, done, total)` is told of bytes while weights are packed for the first time.
    """
    began = time.perf_counter()
    if quantize not in (None, *QUANTIZED_FORMATS):
        raise InputError(f"quantize is {quantize!r}", remedy=f"use {' or '.join(QUANTIZED_FORMATS)}, or None")
    _check_count("context", 1 if context is None else context, MAX_CONTEXT)
    _check_count("parallel", parallel, MAX_PARALLEL)
    with trace.span("load"):
        options = plan_options(threads)
        checkpoint = open_checkpoint(source)
        size = resident_bytes(checkpoint, quantize)
        require_memory(f"the weights of {checkpoint.name!r}", size, "use a smaller model, or a quantised one")
        with system.fork_safe_lock():  # LLVM is asked about the CPU, under its own lock.
            chosen = registry.device(device)
        decoder = Decoder(
            checkpoint, quantize, chosen, options, context=context, parallel=parallel, weight_bytes=size
        )
    with reporting(checkpoint, progress):
        decoder.warm()
    return LanguageModel(checkpoint.name, decoder, chosen, checkpoint.vocabulary, time.perf_counter() - began)
