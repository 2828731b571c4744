"""32 clients with random lengths, of which a third hang up. The ten-minute form is marked slow."""

import contextlib
import json
import mmap
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from llm.tiny_models import some_tokens, write_gguf
from server.servers import command

CLIENTS, LONGEST = 32, 60
GREEDY = {"temperature": 0, "ignore_eos": True}


def text_of(choice):
    return choice.get("text") or choice.get("delta", choice.get("message", {})).get("content", "")


def visit(server, rng, known):
    """Whether it stayed for the whole answer."""
    route, prompt, expected = rng.choice(known)
    if rng.random() < 0.3:
        route, prompt, expected = (
            "/v1/completions",
            {"prompt": some_tokens(rng.randint(1, 300), rng.getrandbits(32))},
            None,
        )
    count, is_streamed = rng.randint(1, LONGEST), rng.random() < 0.7
    body = (
        prompt
        | GREEDY
        | {"max_tokens": count, "stream": is_streamed, "stream_options": {"include_usage": True}}
    )
    leaves = rng.choice(["mid-request", "at once", "mid-answer", *[None] * 6])
    claim = {"Content_Length": "99999"} if leaves == "mid-request" else {}
    with contextlib.closing(server.send(route, body, **claim)) as connection:
        if leaves in ("mid-request", "at once"):
            time.sleep(rng.random() / 20)
            return False
        with connection.getresponse() as reply:
            assert reply.status == 200
            if leaves:
                reply.readline()
                return False
            content = reply.read()
    if is_streamed:
        *events, done, _ = content.split(b"\n\n")
        assert done == b"data: [DONE]"
    chunks = [json.loads(each[6:]) for each in events] if is_streamed else [json.loads(content)]
    assert chunks[-1]["usage"]["completion_tokens"] == count
    if expected:
        assert "".join(text_of(choice) for chunk in chunks for choice in chunk["choices"]) == "".join(
            expected[:count]
        )
    return True


def lone_answers(server):
    """Prompts that share prefixes, each with its answer's pieces."""
    for length in range(1, 300, 40):
        messages = [{"role": "user", "content": ("The user said 1789. " * 20)[:length]}]
        for route, prompt, options in [
            ("/v1/completions", {"prompt": some_tokens(300)[:length]}, {"logprobs": 0}),
            ("/v1/chat/completions", {"messages": messages}, {"logprobs": True}),
        ]:
            # With log probabilities, even a token that has no text is an event.
            content = server.ask(route, prompt | GREEDY | options | {"max_tokens": LONGEST, "stream": True})[
                1
            ]
            choices = [json.loads(each[6:])["choices"][0] for each in content.split(b"\n\n")[:-2]]
            yield route, prompt, [text_of(choice) for choice in choices if choice["logprobs"]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("bursts", [4, pytest.param(600, marks=pytest.mark.slow)])
def test_no_answer_is_lost_and_memory_stays_flat(tmp_path, bursts):
    write_gguf(path := tmp_path / "tiny.gguf")
    # The context is too small for eight long sequences, so some are preempted.
    with command(path, "--context", 1024) as (process, server), ThreadPoolExecutor(CLIENTS) as pool:
        known, rngs = list(lone_answers(server)), [random.Random(seed) for seed in range(CLIENTS)]
        stayed, held = [], []
        for _ in range(bursts):  # All the clients come together, once a second.
            began, folder = time.monotonic(), Path(f"/proc/{process.pid}")
            stayed += pool.map(lambda rng: visit(server, rng, known), rngs)
            resident = int((folder / "statm").read_text().split()[1]) * mmap.PAGESIZE
            held.append((round(resident / 2**20, 1), len(list((folder / "fd").iterdir()))))
            time.sleep(max(0, began + 1 - time.monotonic()) if bursts > 10 else 0)
        for name in ("requests_running", "requests_queued", "kv_cache_used_tokens"):
            server.wait_for(name, 0)
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (0, "")
    print(f"{sum(stayed)} answers of {len(stayed)} requests")
    print("MiB and open files:", *held[:: max(1, bursts // 10)], held[-1])
    (early, early_files), (late, late_files) = held[bursts // 4], held[-1]
    assert late - early < 8 and late_files < early_files + CLIENTS
