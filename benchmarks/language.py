"""Times `tallow serve` beside llama.cpp's `llama-server`: `python benchmarks/language.py FILE.gguf...`.

llama.cpp's programs must be on PATH, built for this CPU. `language_models.py` writes the files.
Both servers get the same new prompts over loopback, in turns, and the one that waits is paused. Linux only.

  decode  tokens a second over 64, after a prompt of 16     deep    the same after a prompt of 2,048
  prompt  tokens a second of a prompt of 512                batch   8 clients, each 16 in and 48 out
  memory  peak resident MiB                                 start   seconds from launch to a first token, warm

The limit is the machine's measured bandwidth over the bytes that one token must read.
With `--perplexity TEXT` it compares the two runtimes' perplexity on that file instead.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tallow
from tallow import llm
from tallow.llm.checkpoints import open_checkpoint
from tallow.support.settings import thread_count

CONTEXT, CLIENTS, CHUNK = 4096, 8, 512
# Clients, prompt tokens, answer tokens. llama.cpp is slowed by what long prompts leave, so those come last.
LOADS = {"decode": (1, 16, 64), "batch": (CLIENTS, 16, 48), "prompt": (1, 512, 1), "deep": (1, 2048, 64)}
FAVOURED_TOKEN = 260  # A whole word in SmolLM2's vocabulary, so that each token is sent as it comes.
COMMANDS = {
    "tallow": [sys.executable, *f"-m tallow serve --context {CONTEXT} --parallel {CLIENTS}".split()],
    "llama.cpp": f"llama-server -c {CONTEXT} -np {CLIENTS} -kvu -cram 0 --no-webui --offline -m".split(),
}


class Server:
    def __init__(self, name: str, model: Path, threads: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [*COMMANDS[name], model, "--host", "127.0.0.1", "--port", self.port, "--threads", threads]
        began, quiet = time.perf_counter(), subprocess.DEVNULL
        self.process = subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet)
        while self.process.poll() is None:
            with contextlib.suppress(ConnectionError):
                self.start = self.arrivals([1000] * 8, 1)[0] - began
                return
            time.sleep(0.01)
        raise SystemExit(f"{name} did not start: {' '.join(map(str, command))}")

    def arrivals(self, prompt: list[int], count: int) -> list[float]:
        body = {"model": "any", "prompt": prompt, "max_tokens": count, "temperature": 0, "stream": True}
        body["logit_bias"] = {FAVOURED_TOKEN: 100}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as link:
            link.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            if (reply := link.getresponse()).status != 200:
                raise ConnectionError(reply.read())
            times = [time.perf_counter() for line in reply if re.search(rb'"text": ?"[^"]', line)]
        assert len(times) == count, f"{len(times)} of {count} tokens came"
        return times

    def rate(self, prompts: list[list[int]], count: int) -> float:
        with ThreadPoolExecutor(len(prompts)) as clients:
            began = time.perf_counter()
            answers = list(clients.map(self.arrivals, prompts, [count] * len(prompts)))
        end = max(times[-1] for times in answers)
        if len(prompts) == 1 and count > 1:
            return (count - 1) / (end - answers[0][0])
        return (len(prompts[0]) if count == 1 else len(prompts) * count) / (end - began)

    def peak_mebibytes(self) -> float:
        return int(Path(f"/proc/{self.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


@contextlib.contextmanager
def paused_server(name: str, model: Path, threads: int) -> Iterator[Server]:
    server = Server(name, model, threads)
    try:
        server.process.send_signal(signal.SIGSTOP)
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def measure(model: Path, threads: int, loads: list[str], rounds: int) -> dict[str, dict[str, float]]:
    """Each server's best figures."""
    figures, random = {name: dict.fromkeys(loads, 0.0) for name in COMMANDS}, np.random.default_rng(0)
    with contextlib.ExitStack() as stack:
        servers, starts = {}, {}
        for name in COMMANDS:
            for _ in range(2):  # The first fills the caches.
                with paused_server(name, model, threads) as server:
                    starts[name] = server.start
            servers[name] = stack.enter_context(paused_server(name, model, threads))
        for load in loads * rounds:
            clients, length, count = LOADS[load]
            prompts = random.integers(1000, 30_000, (clients, length)).tolist()
            for name, server in servers.items():
                server.process.send_signal(signal.SIGCONT)
                figures[name][load] = max(figures[name][load], server.rate(prompts, count))
                server.process.send_signal(signal.SIGSTOP)
        for name, server in servers.items():
            figures[name] |= {"memory": server.peak_mebibytes(), "start": min(starts[name], server.start)}
    return figures


def read_bandwidth(threads: int) -> float:
    """Bytes a second of a float32 matrix of 512 MiB times a vector, by NumPy's BLAS or tallow if quicker."""
    matrix, vector = np.ones((1 << 17, 1024), np.float32), np.ones((1, 1024), np.float32)
    layer = tallow.nn.Linear(1024, len(matrix), False, weights=tallow.nn.Weights({"weight": matrix}))
    ours = tallow.compile(layer, threads=threads)
    calls = [lambda: ours(tallow.tensor(vector)).numpy(), lambda: matrix @ vector[0]]
    return matrix.nbytes / min(min(timeit.repeat(call, number=1, repeat=12)) for call in calls)


def limits(model: Path, bandwidth: float) -> dict[str, float]:
    checkpoint = open_checkpoint(model)
    tensors = checkpoint.tensors
    weights = sum(tensor.data.size for tensor in tensors.values())
    weights -= tensors["embed_tokens.weight"].data.size * ("lm_head.weight" in tensors)
    cached = sum(2 * each.shape[0] for key, each in tensors.items() if re.search(r"[kv]_proj\.weight", key))
    return {load: bandwidth / (weights + cached * (LOADS[load][1] + 32)) for load in ("decode", "deep")}


def perplexities(model: Path, text: Path, threads: int) -> tuple[float, float]:
    """As `llama-perplexity` counts: the second half of each chunk, without its first token."""
    command = ["llama-perplexity", "-m", model, "-f", text, "-c", CHUNK, "-t", threads, "--no-escape"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    theirs = float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[0])
    with llm.load(model, threads=threads) as lm:
        start, losses = lm.tokenizer.starts, []
        tokens = start + lm.tokenize(text.read_text("utf-8").removesuffix("\n"))
        for end in range(CHUNK, len(tokens) + 1, CHUNK):
            chunk = start + tokens[end - CHUNK + len(start) : end]
            logits = lm.logits(chunk)[CHUNK // 2 : -1].astype(np.float64)
            chosen = logits[np.arange(len(logits)), chunk[CHUNK // 2 + 1 :]]
            losses.append(np.log(np.exp(logits - chosen[:, None]).sum(1)))
    return float(np.exp(np.mean(losses))), theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--only", default=",".join(LOADS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--perplexity", type=Path, metavar="TEXT")
    arguments = parser.parse_args()
    threads = thread_count(arguments.threads)
    for model in arguments.models:
        if arguments.perplexity:
            ours, theirs = perplexities(model, arguments.perplexity, threads)
            print(f"{model.stem}: tallow {ours:.4f}, llama.cpp {theirs:.4f} ({ours / theirs - 1:+.2%})")
            continue
        figures = measure(model, threads, arguments.only.split(","), arguments.rounds)
        bandwidth = read_bandwidth(threads)
        ours, theirs, limit = figures["tallow"], figures["llama.cpp"], limits(model, bandwidth)
        print(f"{model.stem + f', {bandwidth / 1e9:.1f} GB/s':30}   tallow llama.cpp    ratio    limit")
        for key in ours:
            cells = [ours[key], theirs[key], ours[key] / theirs[key], *filter(None, [limit.get(key)])]
            print(f"  {key:28}" + "".join(f"{cell:9.4g}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
