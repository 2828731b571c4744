"""Renders a model's chat template, which is a stranger's code, around messages, which are strangers' text.

The special tokens in the template's own strings get a mark that valid text can't contain. Only marked ones
become special tokens, however the template cuts and joins the messages.
"""

from __future__ import annotations

import datetime
import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

from tallow.errors import InputError, ModelError, TallowError

ROLES = ("system", "user", "assistant", "tool")
MAX_TEMPLATE_LENGTH = 200_000
MAX_RENDERED_LENGTH = 64 << 20
MAX_RENDER_SECONDS = 2

_MARK = "\udbff"  # Half of a surrogate pair.
_DEADLINE = "deadline!"  # Not a name, so a template can't set it.
_OWN_VARIABLES = ("messages", "add_generation_prompt", "tools", "documents")


class ChatTemplate:
    def __init__(self, source: str, specials: Mapping[str, int], tokens: Mapping[str, str]) -> None:
        """`tokens` are the variables bos_token and so on."""
        self._specials = specials
        self._lengths = sorted({len(text) for text in specials}, reverse=True)
        self._first_letters = re.compile("|".join({re.escape(text[0]) for text in specials}) or "(?!)")
        self._tokens = {name: self._marked(text) for name, text in tokens.items()}
        environment = _Sandbox()
        try:
            if len(source) > MAX_TEMPLATE_LENGTH:
                raise SecurityError(f"it is longer than {MAX_TEMPLATE_LENGTH:,} characters")
            tree = environment.parse(source)
            for node in tree.find_all(nodes.TemplateData):
                node.data = self._marked(node.data)
            for constant in tree.find_all(nodes.Const):
                if isinstance(constant.value, str):
                    constant.value = self._marked(constant.value)
            self._template = environment.from_string(_Bounds().visit(tree).set_environment(environment))
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise _broken(error) from error

    def render(self, messages: Any, variables: Mapping[str, Any]) -> tuple[list[str], list[int]]:
        """Texts, and the special token between each two."""
        for name in variables.keys() & {*_OWN_VARIABLES, *self._tokens, _DEADLINE}:
            raise InputError(f"the template's variable {name!r} can't be set", remedy="leave it out")
        given = _plain({**variables, "messages": _checked(messages)})
        given |= self._tokens | {"add_generation_prompt": True, "tools": None, "documents": None}
        parts, length = [], 0
        try:
            for part in self._template.generate(given | {_DEADLINE: time.thread_time() + MAX_RENDER_SECONDS}):
                parts.append(part)
                _check_length(length := length + len(part))
        except TallowError:
            raise
        except Exception as error:  # A template can do anything that Python's operators can.
            raise _broken(error) from error
        first, *rest = "".join(parts).split(_MARK)
        texts, specials = [first], []
        for text in rest:
            if special := self._special_at(text, 0):
                specials.append(self._specials[special])
                texts.append(text[len(special) :])
            else:
                texts[-1] += text
        return texts, specials

    def _special_at(self, text: str, start: int) -> str:
        candidates = (text[start : start + length] for length in self._lengths)
        return next((each for each in candidates if each in self._specials), "")

    def _marked(self, text: str) -> str:
        """Also marks the start of a token that the template completes, as in '<|' + role + '|>'."""
        parts, end, copied = [], 0, 0
        for letter in self._first_letters.finditer(text):
            if (start := letter.start()) < end:
                continue
            special, rest = self._special_at(text, start), text[start : start + self._lengths[0]]
            is_begun = start + len(rest) == len(text) and any(
                rest + role + "|>" in self._specials for role in ROLES
            )
            if special or is_begun:
                parts.append(text[copied:start])
                copied, end = start, start + len(special)
        return _MARK.join([*parts, text[copied:]])


def _checked(messages: Any) -> list[dict[str, Any]]:
    remedy = 'pass a list like [{"role": "user", "content": "Hello"}]'
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"the messages are {messages!r:.60}", remedy=remedy)
    for at, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("content"), str):
            raise InputError(f"message {at} has no text as its content", remedy=remedy)
        if message.get("role") not in ROLES:
            cause = f"message {at} has the role {message.get('role')!r:.60}"
            raise InputError(cause, remedy=f"use one of {', '.join(ROLES)}")
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def _plain(data: dict[str, Any]) -> dict[str, Any]:
    """A copy with no object whose methods a template could call, and with no mark."""
    try:
        return json.loads(json.dumps(data, ensure_ascii=False).encode())
    except UnicodeEncodeError as error:
        cause = f"a message has {error.object[error.start]!a}, which is half of a character"
        raise InputError(cause, remedy="don't cut a text inside a character") from None
    except (TypeError, ValueError, RecursionError) as error:
        cause = f"the messages are not plain data: {error}"
        raise InputError(cause, remedy="use only strings, numbers, lists and dicts") from error


def _broken(error: Exception) -> ModelError:
    cause = f"{error!s:.200}".replace(_MARK, "")
    return ModelError(
        f"the model's chat template fails: {cause}", remedy="use another copy of the model, or give it text"
    )


def _check_length(length: int) -> None:
    if length > MAX_RENDERED_LENGTH:
        raise SecurityError(f"it makes a value longer than {MAX_RENDERED_LENGTH:,}")


def _check_time(context: Context) -> None:
    if time.thread_time() > context[_DEADLINE]:
        raise SecurityError(f"it takes over {MAX_RENDER_SECONDS} seconds")


@jinja2.pass_context
def _timed(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time(context)
        yield item


@jinja2.pass_context  # Which also keeps Jinja from evaluating it while it compiles.
def _bounded(context: Context, value: Any) -> Any:
    _check_length(len(value) if isinstance(value, Sized) else 0)
    return value


class _Bounds(NodeTransformer):
    """Jinja's sandbox keeps a template from Python's objects, but not from running for ever."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = _filtered(node.iter, "timed!")
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _filtered(self.generic_visit(node), "bounded!")


def _filtered(node: Any, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the text to train on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: Any) -> NoReturn:
    cause = f"the model's chat template refuses these messages: {message!s:.300}".replace(_MARK, "")
    raise InputError(cause, remedy="change their roles or their order")


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class _Sandbox(ImmutableSandboxedEnvironment):
    """With the settings and functions that transformers gives a template."""

    intercepted_binops = frozenset(("+", "*", "**"))

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
        )
        self.filters.update({"tojson": _to_json, "timed!": _timed, "bounded!": _bounded})
        self.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
        )
        del self.globals["lipsum"]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _check_time(context)
        return _bounded(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        operands: Sequence[Any] = (left, right)
        if operator != "+" and any(isinstance(each, int) and each.bit_length() > 64 for each in operands):
            raise SecurityError("it multiplies a number of over 64 bits")
        if operator == "**" and isinstance(right, int) and right > 64:
            raise SecurityError(f"it raises a number to the power of {right}")
        for items, count in (operands, operands[::-1]) if operator == "*" else ():
            _check_length(len(items) * count if isinstance(items, Sized) and isinstance(count, int) else 0)
        return _bounded(context, super().call_binop(context, operator, left, right))
