"""A language model, through OpenAI's own client."""

import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

openai = pytest.importorskip("openai")

from llm.tiny_models import some_tokens, write_folder, write_gguf  # noqa: E402
from server.servers import Address, command, serving  # noqa: E402

from tallow import llm  # noqa: E402
from tallow.errors import ModelError  # noqa: E402
from tallow.llm.completion import Completion  # noqa: E402
from tallow.server import running  # noqa: E402
from tallow.server.generation import GenerationService  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

HELLO = [{"role": "user", "content": "Größe?"}]
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12}
ENDLESS = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("served") / "tiny.gguf")
    return path


def service_of(path, max_queue=32, **options):
    return GenerationService("tiny", lambda: llm.load(path, threads=1, **options), max_queue, 1 << 20)


@pytest.fixture(scope="module")
def model(path):
    with llm.load(path, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def server(path):
    with serving(service_of(path)) as address:
        yield address


def client_of(server, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def gate(monkeypatch):
    """Each token waits for a release."""
    gate, next_token = threading.Semaphore(0), Completion.next_token
    monkeypatch.setattr(
        Completion, "next_token", lambda *given: gate.acquire(timeout=20) and next_token(*given)
    )
    yield gate
    gate.release(10_000)


def text_of(model, prompt, max_tokens=12, **options):
    return "".join(piece.text for piece in model.generate(prompt, max_tokens, **{"temperature": 0} | options))


def test_chat(client, model):
    reply = client.chat.completions.create(messages=HELLO, **GREEDY)
    [choice], prompt_tokens = reply.choices, len(model.tokenizer.encode_chat(HELLO))
    assert (choice.message.role, choice.message.content) == ("assistant", text_of(model, HELLO))
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", "tiny", "length")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt_tokens, prompt_tokens + 12)

    asked = {"role": "user", "content": [{"type": "text", "text": "More " * 30}]}
    turns = [{"role": "developer", "content": "Be brief."}, *HELLO, choice.message.model_dump(), asked]
    first, again = (client.chat.completions.create(messages=turns, **GREEDY) for _ in range(2))
    assert first.choices[0].message.content == again.choices[0].message.content
    assert again.usage.prompt_tokens_details.cached_tokens > again.usage.prompt_tokens / 2


def test_a_streamed_chat(client, model):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    opening, *middle, ending, usage = client.chat.completions.create(messages=HELLO, **options, **GREEDY)
    assert (opening.object, opening.choices[0].delta.role) == ("chat.completion.chunk", "assistant")
    expected = [piece.text for piece in model.generate(HELLO, 12, temperature=0) if piece.text]
    assert [chunk.choices[0].delta.content for chunk in middle] == expected
    assert {chunk.id for chunk in middle} == {opening.id}
    assert (ending.choices[0].finish_reason, usage.choices, usage.usage.completion_tokens) == (
        "length",
        [],
        12,
    )


@pytest.mark.parametrize("stream", [False, True])
def test_prompts_and_choices(client, model, stream):
    prompts, options = ["The user", "<|im_end|>"], {"model": "m", "seed": 7, "n": 2, "top_p": 0.9}
    expected = [
        text_of(model, each, 16, temperature=1, top_p=0.9, seed=seed) for each in prompts for seed in (7, 8)
    ]
    for prompt in (prompts, list(map(model.tokenize, prompts))):
        reply, texts = client.completions.create(prompt=prompt, stream=stream, **options), [""] * 4
        for chunk in reply if stream else [reply]:
            for choice in chunk.choices:
                texts[choice.index] += choice.text
        assert texts == expected


def test_stop_strings_and_end_tokens(client, model):
    [letter] = model.tokenize("a")
    reply = client.completions.create(prompt="b", logit_bias={letter: 100}, stop=["x", "aaa"], **GREEDY)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
        "",
        "stop",
        3,
    )
    [choice] = client.completions.create(prompt="b", logit_bias={letter: 100}, stop="aab", **GREEDY).choices
    assert (choice.text, choice.finish_reason) == ("a" * 12, "length")
    [choice] = client.chat.completions.create(messages=HELLO, logit_bias={2: 100}, **GREEDY).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_log_probabilities(client, model):
    prompt = model.tokenizer.encode_chat(HELLO)
    logits = model.logits(prompt)[-1].astype(np.float64)
    best = np.sort(logits - np.log(np.exp(logits).sum()))[::-1][:3]
    options = {"messages": HELLO, "logprobs": True, "top_logprobs": 3, **GREEDY}
    content = client.chat.completions.create(**options).choices[0].logprobs.content
    np.testing.assert_allclose([each.logprob for each in content[0].top_logprobs], best, atol=1e-4)
    assert bytes(content[0].bytes) == model.tokenizer.token_bytes(int(logits.argmax()))
    chunks = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(stream=True, **options)]
    assert [each.token for chunk in chunks if chunk for each in chunk.content] == [
        each.token for each in content
    ]
    old = client.completions.create(prompt=prompt, logprobs=3, **GREEDY).choices[0].logprobs
    np.testing.assert_allclose(old.token_logprobs, [each.logprob for each in content], atol=1e-4)
    assert list(old.top_logprobs[0]) == [each.token for each in content[0].top_logprobs]


def test_models(client):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="'tiny'"):
        client.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match="no route POST /v1/embeddings"):
        client.embeddings.create(model="tiny", input="a")


@pytest.mark.parametrize(
    "changes, parameter",
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"mirostat": 1}, "mirostat"),
        ({"prompt": "a"}, "prompt"),
        ({"stream_options": {"other": True}}, "stream_options.other"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].image_url",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        ({"messages": []}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 1000}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        (
            {"logit_bias": {"0" * (key // 300) + str(key % 300): 1 for key in range(3000)}, "n": 128},
            "logit_bias",
        ),
        ({"stop": [""], "stream": True}, "stop"),
    ],
)
def test_refusals_name_the_parameter(client, changes, parameter):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(messages=HELLO, extra_body=changes, **GREEDY)
    assert caught.value.param == parameter and parameter in caught.value.message


@pytest.mark.parametrize(
    "body, status, cause",
    [
        (b"{", 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        ([], 400, "an object"),
        ({}, 400, "prompt"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [1, "a"]}, 400, "prompt"),
        ({"prompt": [[5], [10**30]], "repetition_penalty": 2}, 400, "token"),
        ({"prompt": [-1]}, 400, "token"),
        ({"prompt": "\ud83d"}, 400, "half of a character"),
        ({"prompt": "a", "echo": True}, 400, "echo"),
        ({"prompt": [5] * 2048, "stream": True}, 400, "context_length_exceeded"),
        ({"prompt": "a1" * 400_000}, 400, "context_length_exceeded"),
        ({"prompt": "a" * (8 << 20)}, 413, "--max-body"),
        (iter([b" " * 65536] * 20), 413, "--max-body"),
    ],
    ids=lambda value: repr(value)[:24] if not hasattr(value, "__next__") else "chunked",
)
def test_bad_bodies(server, body, status, cause):
    found, reply = server.ask("/v1/completions", body)
    assert found == status and cause in json.dumps(reply["error"])


def test_values_that_ask_for_nothing(server):
    idle = {
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "user": "u",
        "audio": None,
        "functions": [],
        "service_tier": "auto",
        "stream_options": {"include_usage": True, "include_obfuscation": False},
    }
    status, reply = server.ask("/v1/completions", {"prompt": "a", "logprobs": False, **GREEDY})
    assert (status, reply["choices"][0]["logprobs"]) == (200, None)
    assert server.ask("/v1/chat/completions", {"messages": HELLO, **GREEDY, **idle})[0] == 200


def test_concurrent_answers_equal_lone_ones(server, model):
    def ask(seed):
        body = {"prompt": some_tokens(1 + 9 * seed, seed), "temperature": -(seed == 5), "max_tokens": 12}
        status, reply = server.ask("/v1/completions", body)
        return reply["choices"][0]["text"] if status == 200 else status

    before = server.metric("compute_seconds_count"), server.metric("queue_seconds_bucket", le="+Inf")
    with ThreadPoolExecutor(16) as pool:
        texts = list(pool.map(ask, range(16)))
    assert texts == [
        400 if seed == 5 else text_of(model, some_tokens(1 + 9 * seed, seed)) for seed in range(16)
    ]
    assert server.metric("compute_seconds_count") >= before[0] + 15
    assert server.metric("queue_seconds_bucket", le="+Inf") >= before[1] + 15


def test_tokens_come_while_the_answer_is_unfinished(server, model, gate):
    body = {"prompt": [5], "max_tokens": 4, "stream": True, "logit_bias": {model.tokenize("a")[0]: 100}}
    reply = server.send("/v1/completions", body).getresponse()
    for _ in range(4):
        gate.release()
        assert json.loads(reply.readline()[6:])["choices"][0]["text"] == "a" and reply.readline() == b"\n"
    assert reply.read().endswith(b"data: [DONE]\n\n")


def test_a_failure_in_one_stream(client, monkeypatch):
    def fail(*given):
        raise ModelError("the model gave a logit of nan")

    with monkeypatch.context() as patched:
        patched.setattr(Completion, "next_token", fail)
        with pytest.raises(openai.APIError, match="nan"):
            list(client.completions.create(prompt="a", stream=True, **GREEDY))
        with pytest.raises(openai.InternalServerError, match="nan"):
            client.completions.create(prompt="a", **GREEDY)
    assert client.completions.create(prompt="a", **GREEDY).usage.completion_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(path, gate, stream):
    with serving(service_of(path, 1, parallel=1), max_requests=2) as server:
        first = server.send("/v1/completions", ENDLESS | {"stream": stream})
        server.wait_for("requests_running", 1)
        second = server.send("/v1/completions", ENDLESS | {"stream": stream})
        server.wait_for("requests_queued", 1)
        with client_of(server) as client, pytest.raises(openai.RateLimitError, match="--max-queue"):
            client.completions.create(prompt="a", **GREEDY)
        first.close(), second.close()
        server.wait_for("requests_total", 2, status="499")
        gate.release()
        server.wait_for("compute_seconds_count", 2)
        assert (server.metric("generated_tokens_total"), server.metric("kv_cache_used_tokens")) == (1, 0)


def test_the_api_key_and_web_pages(server, path):
    assert server.ask("/v1/completions", {"prompt": "a"}, Origin="https://example.com")[0] == 403
    with serving(service_of(path), "sesame") as locked, client_of(locked, "sesame") as client:
        assert client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="sesam").completions.create(prompt="a", **GREEDY)
        paths = ("/health", "/health/live", "/metrics", "/v1/models")
        assert [locked.ask(each, Authorization="Bearer é")[0] for each in paths] == [200, 200, 401, 401]


def test_a_model_without_a_template(tmp_path):
    with serving(service_of(write_folder(tmp_path, template=None))) as server, client_of(server) as client:
        assert client.completions.create(prompt="a", **GREEDY).choices
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(messages=HELLO, **GREEDY)


def test_it_is_live_but_not_ready_during_the_load(path):
    def load():
        seen.extend(address.ask(each)[0] for each in ("/health/live", "/health"))
        seen.append(address.send("/v1/completions", {"prompt": "a"}))
        return llm.load(path, threads=1)

    with running.listen("127.0.0.1", 0) as listener:
        address, seen = Address(listener.getsockname()[1]), []
        server = running.Server(GenerationService("tiny", load, 1, 1000), listener, None, 1)
        try:
            server.start()
            assert (*seen[:2], seen[2].getresponse().status, address.ask("/health")[0]) == (
                200,
                503,
                200,
                200,
            )
        finally:
            server.stop()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_the_command_drains_on_sigterm(path):
    with command(path, "--parallel", 1) as (process, server):
        assert server.ask("/v1/models")[1]["data"][0]["id"] == "tiny"
        body = ENDLESS | {"stream": True, "stream_options": {"include_usage": True}}
        replies = [server.send("/v1/completions", body).getresponse() for _ in range(2)]
        process.send_signal(signal.SIGTERM)
        for reply in replies:
            assert json.loads(reply.read().split(b"data: ")[-2])["usage"]["completion_tokens"] == 2000
        assert (process.wait(60), process.stderr.read()) == (0, "")
