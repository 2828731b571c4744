"""`tallow serve --max-batch` beside onnxruntime behind FastAPI: `python benchmarks/serving.py FILE.onnx`.

If the file is missing, DistilBERT for SST-2 is exported to it. Clients on loopback each send one text of
token ids after another, as JSON, and every answer is checked. The servers take turns, and each figure is the
best of its rounds. onnxruntime runs in two ways, and the ratio is to the faster.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

PEER = """
import sys, fastapi, numpy, onnxruntime, uvicorn
path, port, threads, pooled = sys.argv[1], *map(int, sys.argv[2:])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1 if pooled else threads
session, app = onnxruntime.InferenceSession(path, options), fastapi.FastAPI()
def infer(body: dict):
    feeds = {each["name"]: numpy.int64(each["data"]).reshape(each["shape"]) for each in body["inputs"]}
    return {"outputs": [{"data": session.run(None, feeds)[0].ravel().tolist()}]}
async def infer_in_turn(body: dict):
    return infer(body)
app.post("/v2/models/m/infer")(infer if pooled else infer_in_turn)
uvicorn.run(app, port=port, log_level="error", timeout_keep_alive=75)
"""


def export(path: Path) -> None:
    import torch
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    ids = torch.ones(2, 8, dtype=torch.int64)
    names = {"input_names": ["input_ids", "attention_mask"], "output_names": ["logits"]}
    axes = {name: {0: "batch", 1: "length"} for name in names["input_names"]} | {"logits": {0: "batch"}}
    torch.onnx.export(model, (ids, ids), path, dynamo=False, opset_version=17, dynamic_axes=axes, **names)


def cases(path: Path, count: int, length: int) -> list[tuple[bytes, np.ndarray]]:
    """Each client's request, and its answer."""
    import onnxruntime

    ids = np.random.default_rng(0).integers(1000, 30000, (count, length))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    made = []
    for row, answer in enumerate(onnxruntime.InferenceSession(path).run(None, feeds)[0]):
        inputs = [
            {"name": name, "datatype": "INT64", "shape": [1, length], "data": array[row].tolist()}
            for name, array in feeds.items()
        ]
        body = json.dumps({"inputs": inputs})
        head = "POST /v2/models/m/infer HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
        made.append((f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode(), answer))
    return made


async def requests_a_second(port: int, work: list[tuple[bytes, np.ndarray]], seconds: float) -> float:
    async def client(request: bytes) -> list[list[float]]:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        answers = []
        while not answers or time.perf_counter() < began + seconds:
            writer.write(request)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            answers.append(json.loads(body)["outputs"][0]["data"])
        writer.close()
        return answers

    began = time.perf_counter()
    results = await asyncio.gather(*(client(request) for request, _ in work))
    took = time.perf_counter() - began
    for answers, (_, expected) in zip(results, work, strict=True):
        np.testing.assert_allclose(answers, [expected] * len(answers), atol=1e-4)
    return sum(map(len, results)) / took


@contextlib.contextmanager
def server(words: list[object]) -> Iterator[int]:
    """`None` among the words stands for the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([sys.executable, *(str(port if word is None else word) for word in words)])
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield port
    finally:
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--lengths", default="16,32", help="tokens in a request")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if not args.model.exists():
        export(args.model)
    ours = ["-m", "tallow", "serve", args.model, "--name", "m", "--port", None, "--threads", args.threads]
    commands = {
        "tallow": [*ours, "--max-batch", args.clients, "--shape", "input_ids=1,16"],
        "onnxruntime, in turn": ["-c", PEER, args.model, None, args.threads, 0],
        "onnxruntime, a thread each": ["-c", PEER, args.model, None, args.threads, 1],
    }
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(server(words)) for name, words in commands.items()}
        for length in map(int, args.lengths.split(",")):
            work, best = cases(args.model, args.clients, length), dict.fromkeys(ports, 0.0)
            for seconds in [0, *[args.seconds] * args.rounds]:
                for name, port in ports.items():
                    rate = asyncio.run(requests_a_second(port, work, seconds))
                    best[name] = max(best[name], rate if seconds else 0)
            ratio = best["tallow"] / max(rate for name, rate in best.items() if name != "tallow")
            rates = "; ".join(f"{name} {rate:.0f}" for name, rate in best.items())
            print(f"{length} tokens, requests a second: {rates}; ratio {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
