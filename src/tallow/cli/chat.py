"""`tallow chat`."""

from __future__ import annotations

import contextlib
import re
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

import click

import tallow
from tallow.cli import language_options, options
from tallow.cli.terminal import complain, printable, say

if TYPE_CHECKING:
    from tallow.llm import LanguageModel

_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the line feed.
_PIPE_PATIENCE = 3  # Seconds.


@click.command("chat")
@options.model
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The longest answer.")
@click.option("--temperature", default=0.6, show_default=True, help="0 always takes the likeliest token.")
@click.option("--top-p", default=0.9, show_default=True, help="Keep the likeliest tokens, up to this mass.")
@click.option("--top-k", default=0, metavar="N", help="Keep the N likeliest tokens.")
@click.option("--min-p", default=0.0, help="Drop tokens less likely than this share of the likeliest.")
@click.option("--repetition-penalty", default=1.0, help="Above 1, makes earlier tokens less likely.")
@click.option("--seed", type=int, help="Makes the answers repeatable.")
@language_options.context
@language_options.quantize
@options.device
@options.threads
def command(
    model: str,
    prompt: str | None,
    system: str | None,
    max_tokens: int | None,
    context: int | None,
    quantize: str | None,
    device: str | None,
    threads: int | None,
    **sampling: Any,
) -> None:
    """Talk to a language model: a GGUF file, a transformers folder or hf:owner/repo.

    With a PROMPT, or text on standard input, or both, it answers once. Otherwise it keeps a conversation:
    Ctrl-C stops an answer, /clear starts again, and Ctrl-D ends it.
    """
    from tallow.llm.sampling import Sampling

    Sampling(**sampling)  # A wrong option is refused before any download.
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    question = "\n\n".join(text for text in (prompt, _piped_text() if is_piped else None) if text)
    if not question.strip() and (is_piped or prompt is not None):
        raise tallow.InputError(
            "the prompt is empty", remedy="give one after the model, or on standard input"
        )
    with language_options.load(
        model, device, threads, context=context, quantize=quantize, parallel=1
    ) as loaded:
        if not loaded.tokenizer.has_template:
            raise tallow.ModelError(
                f"{loaded.name!r} has no chat template, so it can only continue a text",
                remedy="use its instruction-tuned version, or /v1/completions of `tallow serve`",
            )
        conversation = Conversation(loaded, system, sampling | {"max_tokens": max_tokens})
        if question:
            conversation.ask(question)
        else:
            _converse(conversation)


def _piped_text() -> str:
    notice = threading.Timer(_PIPE_PATIENCE, say, ["waiting for the end of standard input"], {"err": True})
    notice.start()
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        cause = f"standard input is not UTF-8 text: {error.reason} at byte {error.start:,}"
        raise tallow.InputError(cause, remedy="convert it to UTF-8") from None
    finally:
        notice.cancel()


def _converse(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # It gives `input` editing and a history.

    say("Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit ends the chat.", err=True)
    while True:
        try:
            question = input("> ").strip()
        except EOFError:
            return say(err=True)
        try:
            if question == "/exit":
                return
            if question == "/clear":
                conversation.turns.clear()
            elif question:
                conversation.ask(question)
        except KeyboardInterrupt:
            pass
        except tallow.InputError as error:
            complain(error)


class Conversation:
    def __init__(self, model: LanguageModel, system: str | None, options: dict[str, Any]) -> None:
        self._model, self._options = model, options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []

    def ask(self, question: str) -> None:
        """What was written of an interrupted answer stays in the conversation."""
        asked = {"role": "user", "content": question}
        room = self._make_room(asked)
        texts, times, began = [], [], time.perf_counter()
        pieces = self._model.generate([*self._system, *self.turns, asked], **self._options)
        is_terminal = sys.stdout.isatty()
        try:
            for piece in pieces:
                times.append(time.perf_counter())
                texts.append(piece.text)
                # A model's output must not drive the terminal.
                text = (
                    _CONTROLS.sub(lambda found: printable(found[0]), piece.text)
                    if is_terminal
                    else piece.text
                )
                print(text, end="", flush=True)
        finally:
            pieces.close()  # type: ignore[attr-defined]
            self.turns += [asked, {"role": "assistant", "content": "".join(texts)}]
            print(flush=True)
        report = f"{len(times):,} token{'s' * (len(times) != 1)}"
        if times:
            report += f", the first after {times[0] - began:.2f} s"
        if len(times) > 1:
            report += f", then {(len(times) - 1) / max(times[-1] - times[0], 1e-6):,.1f} tokens a second"
        if len(times) in (room, self._options["max_tokens"]):
            report += f"; cut short by {'--context' if len(times) == room else '--max-tokens'}"
        say(f"[{report}]", err=True)

    def _make_room(self, asked: dict[str, str]) -> int:
        """Forgets the oldest turns until an answer has a quarter of the context. Gives the tokens left."""
        limit = self._model.max_tokens
        wanted = min(self._options["max_tokens"] or limit, limit // 4)

        def room(turns: list[dict[str, str]]) -> int:
            return limit - len(self._model.tokenizer.encode_chat([*self._system, *turns, asked], limit=limit))

        left, start = room([]), 0
        if left < 1:  # The model will refuse it, and the conversation is kept.
            return left
        while (left := room(self.turns[start:])) < wanted and start < len(self.turns):
            start += 2
        if start:
            say(f"[the context is full: forgetting the oldest {start} messages]", err=True)
            del self.turns[:start]
        return left
