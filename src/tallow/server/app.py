"""What stands in front of either protocol: the API key, the limit on requests, health, metrics and errors."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
from typing import Any, Protocol

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from tallow.errors import InputError, TallowError
from tallow.server import metrics
from tallow.server.http import HttpError, json_response

_LIVE, _READY = ("/health/live", "/v2/health/live"), ("/health", "/v2/health/ready")
_CLIENT_LEFT = 499
_LINGER_SECONDS = 5
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

log = logging.getLogger("tallow.server")


class Service(Protocol):
    """A protocol, and the model behind it. Its routes are not called before `load` has returned."""

    routes: list[Route]
    metrics: metrics.Metrics

    def error_body(self, error: HttpError) -> dict[str, Any]: ...

    def load(self) -> None: ...

    def warm(self) -> None:
        """Does what some first request would otherwise wait for. Requests may come meanwhile."""

    def close(self) -> None: ...


class App:
    """An ASGI application. Only the event loop's thread may set `loaded`."""

    def __init__(self, service: Service, api_key: str | None, max_requests: int) -> None:
        self.loaded = asyncio.Event()  # Requests wait for it.
        self.state = "loading"  # Then "ready" and "draining", or "failed".
        self.requests = 0  # Unanswered.
        self._service, self._max_requests = service, max_requests
        self._key = api_key.encode() if api_key else None
        routes = [
            *service.routes,
            *(Route(path, self._live) for path in _LIVE),
            *(Route(path, self._ready) for path in _READY),
            Route("/metrics", self._metrics),
        ]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # With one, the router raises its 404 and 405.
        status, is_counted, is_unread = 0, scope["method"] == "POST", True

        async def noting_end() -> Message:
            nonlocal is_unread
            message = await receive()
            is_unread = message.get("more_body", False)
            return message

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        self.requests += is_counted
        try:
            try:
                if scope["path"] not in _LIVE + _READY:
                    await self._admit(Request(scope))
                await self._router(scope, noting_end, noting_status)
            finally:
                self.requests -= is_counted
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            refusal = http_error(error, scope)
            if not status:
                status = refusal.status
                await self._refuse(refusal, receive, send, is_unread)
        if is_counted:
            self._service.metrics.requests.add(1, status)

    async def _admit(self, request: Request) -> None:
        if self._key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                key.strip().encode("latin-1"), self._key
            ):
                message = "the API key is wrong or missing: send the header 'Authorization: Bearer KEY'"
                raise HttpError(401, message, code="invalid_api_key")
        elif request.headers.get("origin", "").startswith(("http", "null")):
            # Any page that the user opens can make the browser post to loopback.
            raise HttpError(403, "requests from web pages are refused unless the server has an --api-key")
        if request.method == "POST" and self.requests > self._max_requests:
            raise queue_full()
        if request.scope["path"] != "/metrics":
            await self.loaded.wait()
            if self.state == "failed":
                raise HttpError(503, "the model was not loaded")

    async def _refuse(self, error: HttpError, receive: Receive, send: Send, is_unread: bool) -> None:
        response = json_response(self._service.error_body(error), error.status, _HEADERS.get(error.status))
        await send({"type": "http.response.start", "status": error.status, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body, "more_body": True})
        # Closing on a client that is still sending would reset its connection before it reads the answer.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while is_unread and (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})

    async def _live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: Request) -> Response:
        is_ready = self.state == "ready"
        return json_response({"ready": is_ready, "state": self.state}, 200 if is_ready else 503)

    async def _metrics(self, request: Request) -> Response:
        return Response(self._service.metrics.text(), media_type=metrics.CONTENT_TYPE)


def queue_full() -> HttpError:
    return HttpError(429, "the server's queue is full: try again, or raise --max-queue", code="queue_full")


def http_error(error: BaseException, scope: Scope) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, f"there is no route {scope['method']} {scope['path'][:200]}")
    if isinstance(error, InputError):
        return HttpError(400, str(error), getattr(error, "option", None))
    if isinstance(error, TallowError):
        log.error("%s", error)
        return HttpError(500, str(error))
    log.error("a request failed", exc_info=error)
    return HttpError(500, f"the server failed with {type(error).__name__}; its log has the details")
