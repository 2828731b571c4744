"""What both protocols need of HTTP: errors, bodies within a limit, and word of a client that has left."""

from __future__ import annotations

import asyncio
import contextlib
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

MAX_BODY_PAUSE = 60  # Seconds.

Idle = Mapping[str, tuple[Any, ...]]  # For fields that are not implemented, the values that ask for nothing.


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, parameter: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.parameter, self.code = status, parameter, code


def invalid(parameter: str, value: Any, wanted: str) -> HttpError:
    return HttpError(400, f"{parameter} is {value!r:.60}, and must be {wanted}", parameter)


def unsupported(parameter: str) -> HttpError:
    parameter = parameter[:100]
    return HttpError(
        400, f"tallow does not implement the parameter {parameter!r}", parameter, "unsupported_parameter"
    )


def fields(value: Any, name: str, known: tuple[str, ...], idle: Idle | None = None) -> dict[str, Any]:
    """A JSON object's fields, less those that are null or `idle`. `name` is empty for the request itself."""
    if not isinstance(value, dict):
        raise invalid(name or "the request", value, "an object")
    given = {key: each for key, each in value.items() if each not in (None, *(idle or {}).get(key, ()))}
    for key in given:
        if key not in known:
            raise unsupported(f"{name}.{key}" if name else key)
    return given


def flag(given: dict[str, Any], name: str, default: bool = False) -> bool:
    if not isinstance(value := given.get(name, default), bool):
        raise invalid(name, value, "true or false")
    return value


to_json = json.JSONEncoder(separators=(",", ":")).encode


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def from_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"the request is not JSON: {error}") from None


def byte_count(request: Request, header: str, default: int) -> int:
    text = request.headers.get(header, str(default))
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise invalid(header, text, "a number of bytes")
    return int(text)


async def read_body(request: Request, limit: int) -> bytes:
    def check(size: int) -> None:
        if size > limit:
            raise HttpError(413, f"the request is over the limit of {limit:,} bytes, which --max-body sets")

    check(byte_count(request, "content-length", 0))
    encoding = request.headers.get("content-encoding", "identity")
    if encoding not in ("identity", "gzip", "deflate"):
        raise HttpError(415, f"the request's encoding is {encoding!r:.60}, and must be gzip, deflate or none")
    chunks, size, loop = [], 0, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(MAX_BODY_PAUSE) as pause:
            async for chunk in request.stream():
                check(size := size + len(chunk))
                chunks.append(chunk)
                pause.reschedule(loop.time() + MAX_BODY_PAUSE)
    except TimeoutError:
        raise HttpError(408, f"the request's body stopped coming for {MAX_BODY_PAUSE} seconds") from None
    body = b"".join(chunks)
    if encoding != "identity":
        try:
            body = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(body, limit + 1)  # With either header.
        except zlib.error as error:
            raise HttpError(400, f"the request is not {encoding}: {error}") from None
        check(len(body))
    return body


@contextlib.contextmanager
def until_disconnect(request: Request, abandon: Callable[[], None]) -> Iterator[None]:
    """If the client leaves, the block is cancelled and raises `ClientDisconnect`.

    The body must have been read. `abandon` is called however the block ends.
    """
    handler: Any = asyncio.current_task()

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        handler.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    except asyncio.CancelledError:
        if watcher.done() and not handler.uncancel():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
        abandon()
