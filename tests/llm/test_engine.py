import gc
import os
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from llm.tiny_models import VOCABULARY_SIZE, config_of, some_tokens, write_gguf
from user_files import cli

import tallow
from tallow import llm
from tallow.llm.decoder import Decoder
from tallow.llm.engine import QueueFullError
from tallow.llm.tokenizer import ContextLengthError


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("engine") / "tiny.gguf", config_of("gemma3_text"), "Q8_0")
    return path


@pytest.fixture
def lm(path):
    with llm.load(path, threads=1, context=1024, parallel=4) as lm:
        yield lm


class Greedy:
    """Keeps the logits that it was shown."""

    def __init__(self, lm, prompt, count, done=None):
        self.rows = []
        self.request = lm.engine.submit(prompt, self.next_token, count, done)

    def next_token(self, logits):
        self.rows.append(logits.copy())
        return int(logits.argmax())

    def logits(self):
        self.request.wait()
        return np.stack(self.rows)


class Gate:
    """Holds the engine still inside the block, so that what is submitted there arrives together."""

    def __init__(self, lm):
        self.entered, self.opened = threading.Event(), threading.Event()
        self.request = lm.engine.submit([5], self.next_token)

    def next_token(self, logits):
        self.entered.set()
        self.opened.wait(60)

    def __enter__(self):
        assert self.entered.wait(60)

    def __exit__(self, *exception):
        self.opened.set()


def alone(path, prompt, count):
    with llm.load(path, threads=1, context=1024, parallel=1) as lm:
        return Greedy(lm, prompt, count).logits()


@pytest.mark.parametrize("kind", ["F32", "F16", "Q4_0"])
def test_decoding_gives_the_logits_of_the_whole_text(kind, tmp_path):
    write_gguf(tmp_path / "m.gguf", config_of("qwen3", hidden_size=288, intermediate_size=1056), kind)
    lm = llm.load(tmp_path / "m.gguf", threads=2)
    prompt = some_tokens(300)
    decoded = Greedy(lm, prompt, 40).logits()
    whole = lm.logits(prompt + decoded.argmax(1).tolist())
    assert whole.shape == (340, VOCABULARY_SIZE)
    np.testing.assert_array_equal(decoded, whole[299:-1])


@pytest.mark.parametrize("context", [1024, 352], ids=["roomy", "preempted"])
def test_answers_are_the_same_alone_and_in_a_batch(path, context):
    cases = [
        (some_tokens(size, size), count) for size, count in [(1, 200), (31, 170), (290, 30), (33, 90)] * 2
    ]
    with llm.load(path, threads=2, context=context, parallel=5) as lm:
        with Gate(lm):
            answers = [Greedy(lm, *case) for case in cases]
        for answer, case in zip(answers, cases, strict=True):
            np.testing.assert_array_equal(answer.logits(), alone(path, *case))
        stats = lm.engine.stats()
    assert (stats.queued, stats.running, stats.used_tokens) == (0, 0, 0)
    assert stats.steps < sum(count for _, count in cases) * (0.4 if context == 1024 else 1)


def test_a_later_turn_reuses_the_earlier_ones(lm, path):
    first = Greedy(lm, prompt := some_tokens(70), 40)
    later = prompt + first.logits().argmax(1).tolist() + some_tokens(9, 1)
    second = Greedy(lm, later, 12)
    np.testing.assert_array_equal(second.logits(), alone(path, later, 12))
    assert (first.request.cached_tokens, second.request.cached_tokens) == (0, 96)
    other = Greedy(lm, changed := [later[0] + 1, *later[1:]], 3)
    np.testing.assert_array_equal(other.logits(), alone(path, changed, 3))
    assert other.request.cached_tokens == 0


def test_streams_flow_while_a_long_prompt_is_read(lm):
    with Gate(lm):
        stream, seen = Greedy(lm, [7], 50), []
        long = Greedy(lm, some_tokens(900), 1, lambda request: seen.append(len(stream.rows)))
    long.logits()
    assert 5 <= seen[0] < 50


def test_decoding_compiles_binds_and_allocates_nothing(lm):
    Greedy(lm, [7], 1).logits()
    before, memory = tallow.stats(), tallow.memory()
    Greedy(lm, [8], 100).logits()
    assert (tallow.stats(), tallow.memory()) == (before, memory)


def test_cancelling_frees_slots_and_places_in_the_queue(lm):
    lm.engine.max_queued = 3
    with Gate(lm):
        waiting = [Greedy(lm, some_tokens(50, seed), 500) for seed in range(6)]
        with pytest.raises(QueueFullError, match="6 requests"):
            Greedy(lm, [1], 1)
        for each in waiting:
            each.request.cancel()
    for each in waiting:
        with pytest.raises(tallow.CancelledError):
            each.logits()
        assert not each.rows
    pieces = lm.generate([5], temperature=0, ignore_eos=True)
    next(pieces)
    pieces.close()
    Greedy(lm, [1], 1).logits()
    assert lm.engine.stats()[:3] == (0, 0, 0)


@pytest.mark.parametrize("bad", [lambda logits: 1 // 0, lambda logits: VOCABULARY_SIZE, lambda logits: 1.5])
def test_one_failure_harms_no_other(lm, path, bad):
    with Gate(lm):
        failing, good = lm.engine.submit([4], bad, 5, lambda request: 1 // 0), Greedy(lm, [9], 5)
    with pytest.raises((ZeroDivisionError, tallow.InputError, TypeError)):
        failing.wait()
    np.testing.assert_array_equal(good.logits(), alone(path, [9], 5))
    assert (failing.finish, good.request.finish) == ("error", "length")


def test_a_failed_step_fails_its_requests_and_no_later_one(lm, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "run", lambda *arguments: bytearray(1 << 62))
        with pytest.raises(MemoryError):
            list(lm.generate(some_tokens(99)))
    np.testing.assert_array_equal(Greedy(lm, some_tokens(99), 3).logits(), alone(path, some_tokens(99), 3))


def test_an_answer_ends_with_the_context(path):
    with llm.load(path, threads=1, context=50) as lm:
        assert len(list(lm.generate(some_tokens(45), ignore_eos=True))) == 5
        assert list(lm.generate([1], max_tokens=0)) == []
        assert len(lm.logits(some_tokens(50))) == 50
        with pytest.raises(ContextLengthError, match="50 tokens, and the context holds 50"):
            lm.generate(some_tokens(50))
        with pytest.raises(ContextLengthError):
            lm.logits(some_tokens(51))


@pytest.mark.parametrize("tokens", [[], [-1], [VOCABULARY_SIZE], [1.5], "text", [[1, 2]], None, [1 << 70]])
def test_bad_tokens(lm, tokens):
    with pytest.raises(tallow.InputError):
        lm.logits(tokens)


@pytest.mark.parametrize("options", [{"max_tokens": -1}, {"max_tokens": 2.5}, {"beams": 2}])
def test_bad_options_are_named(lm, options):
    with pytest.raises(tallow.InputError, match=next(iter(options))):
        lm.generate([1], **options)


def test_text_tokens_and_messages_generate(lm):
    def tokens_of(prompt):
        return [piece.token for piece in lm.generate(prompt, 6, temperature=0, ignore_eos=True)]

    expected = Greedy(lm, lm.tokenize("the capital"), 6).logits().argmax(1).tolist()
    assert tokens_of("the capital") == tokens_of(lm.tokenize("the capital")) == expected
    assert len(tokens_of([{"role": "user", "content": "the capital"}])) == 6


def test_explain_and_profile_name_the_layers(lm):
    text = lm.explain("the capital").text(None)
    assert "self_attn" in text and "lm_head" in text
    with tallow.profile() as report:
        list(lm.generate([5], 3, ignore_eos=True))
    assert "down_proj" in report.text(None)


def test_the_command_line_explains_and_warms(path):
    text = cli("explain", path, "--tokens", 40, "--threads", 1, "--first")
    assert "one token after 40" in text and "lm_head" in text and "--first is ignored" in text
    assert "0 compiled" in cli("warm", path, "--threads", 1)


def test_closing_cancels_and_refuses(path):
    lm = llm.load(path, threads=1)
    request = lm.engine.submit([1], lambda logits: time.sleep(0.01) or 1)
    lm.close()
    assert request.finish == "cancelled"
    with pytest.raises(tallow.InputError, match="closed"):
        lm.logits([1])


def test_an_idle_model_is_collected(path):
    lm = llm.load(path, threads=1)
    lm.logits([1])
    engine = weakref.ref(lm.engine)
    del lm
    for _ in range(500):
        gc.collect()
        if engine() is None:
            return
        time.sleep(0.01)
    pytest.fail("the engine is still alive")


def test_a_program_may_fork_and_exit_in_the_middle_of_an_answer(path):
    program = f"""
import os, sys
from tallow import llm
lm = llm.load({str(path)!r}, threads=2)
expected = lm.logits([1, 2, 3]).tobytes()
pieces = lm.generate([1], ignore_eos=True)
next(pieces)
if {hasattr(os, "fork")}:
    if not os.fork():
        os._exit(lm.logits([1, 2, 3]).tobytes() != expected)
    assert os.wait()[1] == 0
pieces = lm.generate([2], ignore_eos=True)
next(pieces)
assert "torch" not in sys.modules and "onnx" not in sys.modules
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
