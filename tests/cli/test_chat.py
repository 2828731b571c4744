import os
import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from llm.tiny_models import write_gguf

from tallow import llm
from tallow.cli import chat, main
from tallow.llm.completion import Piece

GREEDY = ["--temperature", "0", "--max-tokens", "9", "--threads", "1"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("chat") / "tiny.gguf")
    return str(path)


@pytest.fixture(scope="module")
def model(path):
    with llm.load(path, threads=1, context=128) as model:
        yield model


def answer(model, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return "".join(piece.text for piece in model.generate(messages, 9, temperature=0))


@pytest.mark.parametrize(
    "words, piped, question",
    [(["Why?"], "", "Why?"), ([], "\ufeffGröße\n", "Größe"), (["Sum up"], "a\nb\n", "Sum up\n\na\nb")],
)
def test_one_answer(path, model, words, piped, question):
    done = CliRunner().invoke(main, ["chat", path, *words, "--system", "Be brief", *GREEDY], piped.encode())
    expected = answer(model, ("system", "Be brief"), ("user", question)) + "\n"
    assert done.stdout_bytes.decode().replace(os.linesep, "\n") == expected
    assert re.search(r"9 tokens, .* tokens a second; cut short by --max-tokens", done.stderr)


@pytest.mark.parametrize(
    "words, piped, cause",
    [
        ([], b"\n", "prompt is empty"),
        ([], b"\xe9t\xe9", "not UTF-8"),
        (["a", "--top-p", "2"], b"", "top_p is 2"),
        (["--context", "64"], b"1" * 100, "the context holds 64"),
    ],
)
def test_refusals(path, words, piped, cause):
    done = CliRunner().invoke(main, ["chat", path, *words, *GREEDY], piped)
    assert (done.exit_code, done.stdout) == (1, "") and cause in done.stderr


def test_a_model_without_a_template(tmp_path):
    write_gguf(path := tmp_path / "base.gguf", template=None)
    assert "no chat template" in CliRunner().invoke(main, ["chat", str(path), "a", *GREEDY]).stderr


def test_a_conversation_is_kept_until_the_context_is_full(model, capsys):
    conversation = chat.Conversation(model, None, {"temperature": 0, "max_tokens": 9})
    conversation.ask("One")
    conversation.ask("Two")
    first = answer(model, ("user", "One"))
    second = answer(model, ("user", "One"), ("assistant", first), ("user", "Two"))
    assert capsys.readouterr().out == f"{first}\n{second}\n"
    conversation.ask("1" * 90)
    assert "forgetting the oldest 4 messages" in capsys.readouterr().err and len(conversation.turns) == 2


def test_an_answer_cannot_drive_the_terminal(model, monkeypatch, capsys):
    monkeypatch.setattr(
        model, "generate", lambda *given, **options: (Piece(text, 5) for text in ["\x1b[2J\t👩\u200d👧\n"])
    )
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    chat.Conversation(model, None, {"max_tokens": None}).ask("a")
    assert capsys.readouterr().out == "\\x1b[2J\t👩\u200d👧\n\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_ctrl_c_stops_an_answer_and_not_the_chat(path):
    # The model is slowed, and never ends an answer by itself.
    program = (
        "import signal, time; from tallow.cli import main; from tallow.llm.sampling import Sampler;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "Sampler.choose = lambda *given: time.sleep(0.01) or (ord('~') - 30, None, None); main()"
    )
    ours, theirs = os.openpty()
    words = [sys.executable, "-c", program, "chat", path, "--threads", "1"]
    with (
        subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs) as process,
        open(ours, "r+b", 0) as terminal,
    ):
        os.close(theirs)

        def read_until(wanted):
            seen = b""
            while wanted not in seen:
                seen += terminal.read(1)
            return seen

        try:
            for _ in range(2):
                assert b"tokens a second" not in read_until(b"> ")
                terminal.write(b"Hello\n")
                read_until(b"~~~")
                process.send_signal(signal.SIGINT)
            read_until(b"> ")
            terminal.write(b"/exit\n")
            assert process.wait(60) == 0
        finally:
            process.kill()
