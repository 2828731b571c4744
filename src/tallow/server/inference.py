"""The Open Inference Protocol (KServe's version 2) over HTTP, for a `Model`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import tallow
from tallow.model.model import Model
from tallow.runtime.maps import as_arrays
from tallow.server import tensors
from tallow.server.batching import Batcher, Job
from tallow.server.http import (
    HttpError,
    byte_count,
    fields,
    flag,
    from_json,
    invalid,
    json_response,
    read_body,
    to_json,
    until_disconnect,
)
from tallow.server.metrics import Metrics

VERSION = "1"
_JSON_LENGTH = "Inference-Header-Content-Length"


class InferenceService:
    def __init__(self, name: str, load: Callable[[], Model], max_batch: int, max_body: int) -> None:
        """`load` gives a model that is warm."""
        self._name, self._load, self._max_batch, self._max_body = name, load, max_batch, max_body
        self._waiting: dict[Job, asyncio.Future[None]] = {}
        self._loop: asyncio.AbstractEventLoop
        self._batcher: Batcher | None = None
        self.metrics = Metrics()
        self.routes = [Route("/v2", self._server)]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            self.routes += [
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(f"{model}/ready", self._ready),
                Route(model, self._metadata),
            ]

    def error_body(self, error: HttpError) -> dict[str, Any]:
        return {"error": str(error)}

    def load(self) -> None:
        self._model = self._load()
        self._batcher = Batcher(self._model, self._max_batch, self.metrics, self._deliver)

    def warm(self) -> None:
        pass

    def close(self) -> None:
        if self._batcher:
            self._batcher.close()
            self._model.close()

    def _check_model(self, request: Request) -> None:
        name, version = request.path_params["name"], request.path_params.get("version", VERSION)
        if (name, version) != (self._name, VERSION):
            asked = f"{name!r:.100}" if version == VERSION else f"version {version!r:.20} of {name!r:.100}"
            raise HttpError(
                404, f"the server has version {VERSION} of the model {self._name!r}, and not {asked}"
            )

    async def _server(self, request: Request) -> Response:
        return json_response(
            {"name": "tallow", "version": tallow.__version__, "extensions": ["binary_tensor_data"]}
        )

    async def _ready(self, request: Request) -> Response:
        self._check_model(request)
        return json_response({"name": self._name, "ready": True})

    async def _metadata(self, request: Request) -> Response:
        self._check_model(request)
        inputs, outputs = (
            list(tensors.described(infos)) for infos in (self._model.inputs, self._model.outputs)
        )
        return json_response(
            {
                "name": self._name,
                "versions": [VERSION],
                "platform": "tallow",
                "inputs": inputs,
                "outputs": outputs,
            }
        )

    async def _infer(self, request: Request) -> Response:
        self._check_model(request)
        body = await read_body(request, self._max_body)
        length = byte_count(request, _JSON_LENGTH, len(body))
        if length > len(body):
            raise invalid(_JSON_LENGTH, length, f"at most the body's {len(body)} bytes")
        given = fields(from_json(body[:length]), "", ("id", "parameters", "inputs", "outputs"))
        if not isinstance(given.get("id", ""), str):
            raise invalid("id", given["id"], "a string")
        parameters = fields(given.get("parameters", {}), "parameters", ("binary_data_output",))
        is_binary = flag(parameters, "binary_data_output")
        wanted = _wanted(given.get("outputs", []), is_binary)
        feeds = tensors.read_feeds(given.get("inputs"), memoryview(body)[length:], self._model.inputs)
        outputs = sorted({self._output_of(name) for name in wanted})
        del body
        results = await self._run(request, Job(feeds, outputs or None))

        entries, parts = [], []
        for name, as_binary in (wanted or dict.fromkeys(results, is_binary)).items():
            arrays = as_arrays({(output := self._output_of(name)): results[output]})
            if name != output and name not in arrays:
                raise HttpError(400, f"the output {output!r} has no part {name!r:.100}")
            for part in arrays if name == output else [name]:
                array = arrays[part]
                if part == f"{output}/values" and array.dtype.kind == "f":  # A map has Python's floats.
                    array = array.astype(
                        next(info.dtype for info in self._model.outputs if info.name == output)
                    )
                entry, data = tensors.written(part, array, as_binary)
                entries.append(entry)
                parts.append(data)
        echoed = {"id": given["id"]} if "id" in given else {}
        reply = {"model_name": self._name, "model_version": VERSION, **echoed, "outputs": entries}
        if not any("parameters" in entry for entry in entries):
            return json_response(reply)
        header = to_json(reply).encode()
        return Response(
            b"".join([header, *parts]), 200, {_JSON_LENGTH: str(len(header))}, "application/octet-stream"
        )

    def _output_of(self, name: str) -> str:
        """The model's output that the tensor is, or is a part of."""
        whole = name.rpartition("/")[0]
        is_part = any(info.name == whole and info.container for info in self._model.outputs)
        return whole if is_part and all(info.name != name for info in self._model.outputs) else name

    async def _run(self, request: Request, job: Job) -> dict[str, Any]:
        batcher, self._loop = self._batcher, asyncio.get_running_loop()
        assert batcher

        def abandon() -> None:
            if self._waiting.pop(job, None):
                batcher.cancel(job)

        with until_disconnect(request, abandon):
            finished = self._waiting[job] = self._loop.create_future()
            batcher.submit(job)
            await finished
        result, job.result = job.result, None
        if isinstance(result, Exception):
            raise result
        return result

    def _deliver(self, jobs: list[Job]) -> None:
        def wake() -> None:
            for job in jobs:
                if (finished := self._waiting.pop(job, None)) and not finished.done():
                    finished.set_result(None)

        self._loop.call_soon_threadsafe(wake)


def _wanted(entries: Any, is_binary: bool) -> dict[str, bool]:
    """Whether each output that is asked for goes as binary data."""
    if not isinstance(entries, list):
        raise invalid("outputs", entries, "a list")
    wanted = {}
    for at, entry in enumerate(entries):
        given = fields(entry, f"outputs[{at}]", ("name", "parameters"))
        if not isinstance(given.get("name"), str):
            raise invalid(f"outputs[{at}].name", given.get("name"), "a string")
        parameters = fields(given.get("parameters", {}), f"outputs[{at}].parameters", ("binary_data",))
        wanted[given["name"]] = flag(parameters, "binary_data", is_binary)
    return wanted
