"""Reads the bodies of OpenAI's two completion routes. What tallow does not implement is refused by name."""

from __future__ import annotations

from typing import Any, NamedTuple

from tallow.llm.completion import OPTIONS
from tallow.llm.sampling import MAX_LOGPROBS, check_number
from tallow.server.http import HttpError, Idle, fields, flag, invalid

MAX_CHOICES = 128
MAX_BIASES = 300_000  # Counted for each choice. They are checked while other requests wait.
_TEXT_MAX_TOKENS = 16  # OpenAI's default.

# These change nothing in an answer. The server has one model, whatever a client calls it.
_LABELS = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key")
# Clients send these unasked, with values that ask for nothing.
_IDLE: Idle = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
_IDLE_STREAMING = {"continuous_usage_stats": (False,), "include_obfuscation": (False,)}
_IDLE_MESSAGE: Idle = {"annotations": ([],), "tool_calls": ([],)}  # In an answer that a client sends back.
_SHARED = (*OPTIONS, *_LABELS, "max_tokens", "n", "stream", "stream_options")
_CHAT = (*_SHARED, "messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs")
_TEXT = (*_SHARED, "prompt")


class Order(NamedTuple):
    is_chat: bool
    prompts: list[Any]  # Each is text, token ids or messages.
    variables: dict[str, Any]  # For the chat template.
    choices: int  # For each prompt.
    max_tokens: int | None
    options: dict[str, Any]
    is_streamed: bool
    streams_usage: bool


def read(body: Any, is_chat: bool) -> Order:
    given = fields(body, "", _CHAT if is_chat else _TEXT, _IDLE)
    prompts = [_messages(given.get("messages"))] if is_chat else _prompts(given.get("prompt"))
    check_number("n", choices := given.get("n", 1), 1, MAX_CHOICES // len(prompts), whole=True)
    limits = [name for name in ("max_tokens", "max_completion_tokens") if name in given]
    for name in limits:
        check_number(name, given[name], 1, 2**63 - 1, whole=True)
    options = {name: given[name] for name in OPTIONS if name in given}
    if isinstance(biases := options.get("logit_bias"), dict):  # JSON's keys are strings.
        if len(biases) * choices * len(prompts) > MAX_BIASES:
            raise HttpError(400, f"logit_bias has over {MAX_BIASES:,} entries for all choices", "logit_bias")
        options["logit_bias"] = {
            int(key) if key.isdecimal() and len(key) < 20 else key: bias for key, bias in biases.items()
        }
    if is_chat:
        check_number("top_logprobs", count := given.get("top_logprobs", 0), 0, MAX_LOGPROBS, whole=True)
        options["logprobs"] = count if flag(given, "logprobs") else None
        if count and options["logprobs"] is None:
            raise HttpError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    elif options.get("logprobs") is False:  # Some clients send the chat route's form to both.
        del options["logprobs"]
    if not isinstance(variables := given.get("chat_template_kwargs", {}), dict):
        raise invalid("chat_template_kwargs", variables, "an object")
    streaming = fields(given.get("stream_options", {}), "stream_options", ("include_usage",), _IDLE_STREAMING)
    return Order(
        is_chat,
        prompts,
        variables,
        choices,
        min((given[name] for name in limits), default=None if is_chat else _TEXT_MAX_TOKENS),
        options,
        flag(given, "stream"),
        flag(streaming, "include_usage"),
    )


def _prompts(prompt: Any) -> list[Any]:
    is_list = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if is_list else [prompt]
    if len(prompts) > MAX_CHOICES or not all(
        isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int})
        for each in prompts
    ):
        raise invalid("prompt", prompt, f"text, token ids, or a list of up to {MAX_CHOICES} of either")
    return prompts


def _messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not messages:
        raise invalid("messages", messages, "a list of at least one message")
    return [_message(message, f"messages[{at}]") for at, message in enumerate(messages)]


def _message(message: Any, where: str) -> dict[str, Any]:
    given = fields(message, where, ("role", "content", "name", "reasoning_content"), _IDLE_MESSAGE)
    if isinstance(parts := given.get("content"), list):
        given["content"] = "\n".join(_text(part, f"{where}.content[{at}]") for at, part in enumerate(parts))
    return given | {"role": "system"} if given.get("role") == "developer" else given


def _text(part: Any, where: str) -> str:
    given = fields(part, where, ("type", "text"))
    if given.get("type") != "text" or not isinstance(given.get("text"), str):
        raise invalid(where, part, "text")
    return given["text"]
