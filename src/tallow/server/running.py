"""A server's life. The event loop has its own thread, so health checks are answered during the load."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import signal
import socket
import threading
import time
from collections.abc import Callable

import uvicorn

from tallow.errors import InputError, TallowError
from tallow.server.app import App, Service

MAX_DRAIN_SECONDS = 300
_MAX_WARM_DELAY = 0.5
_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # Longer than clients and load balancers keep a connection, so they close it first.


class _Terminated(BaseException):
    pass


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = f"can't listen on {host} at port {port}: {getattr(error, 'strerror', error)}"
        raise InputError(cause, remedy="choose another --port or --host") from error
    # asyncio turns Nagle's delay off only on a socket that names its protocol.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Server:
    def __init__(
        self, service: Service, listener: socket.socket, api_key: str | None, max_requests: int
    ) -> None:
        self._service, self._listener = service, listener
        self._app = App(service, api_key, max_requests)
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            http="h11",  # It bounds a request's headers.
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=MAX_DRAIN_SECONDS,
        )
        self._uvicorn, self._loop, self._ended = (
            uvicorn.Server(config),
            asyncio.new_event_loop(),
            threading.Event(),
        )

    def start(self, on_loaded: Callable[[], None] = lambda: None) -> None:
        """Returns when the model is loaded and warm."""
        threading.Thread(target=self._serve, name="tallow-http", daemon=True).start()
        try:
            self._service.load()
        except BaseException:
            self._app.state = "failed"
            raise
        finally:
            self._loop.call_soon_threadsafe(self._app.loaded.set)
        on_loaded()
        # Requests that have waited go first: warming holds the GIL, and they make what they need themselves.
        deadline = time.monotonic() + _MAX_WARM_DELAY
        while self._app.requests and time.monotonic() < deadline:
            time.sleep(0.01)
        self._service.warm()
        self._app.state = "ready"

    def stop(self) -> None:
        """Takes no more connections, and finishes the requests that it has."""
        if self._app.state != "failed":
            self._app.state = "draining"
        self._uvicorn.should_exit = True
        self._wait()
        self._service.close()
        self._loop.close()

    def run(self, on_ready: Callable[[], None]) -> None:
        """On the main thread, until SIGTERM or Ctrl-C. A second signal does not wait for the requests."""

        def terminate(number: int, frame: object) -> None:
            raise _Terminated

        earlier = signal.signal(signal.SIGTERM, terminate)
        try:
            # Or each full collection would walk the modules and the model's plans, in some request.
            self.start(on_loaded=gc.freeze)
            on_ready()
            self._wait()
            raise TallowError("the HTTP server has ended", remedy="see the messages above")
        except _Terminated:
            pass
        finally:
            signal.signal(signal.SIGTERM, earlier)
            self.stop()

    def _serve(self) -> None:
        try:
            self._loop.run_until_complete(self._uvicorn.serve([self._listener]))
        finally:
            self._ended.set()

    def _wait(self) -> None:
        while not self._ended.wait(1):  # On Windows, Ctrl-C does not end a wait.
            pass
