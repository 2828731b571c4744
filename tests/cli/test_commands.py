import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from user_files import classifier, cli, photo, text_model

from tallow.cli import COMMANDS
from tallow.cli.terminal import printable

X = photo(20, 30).transpose(2, 0, 1)[None] / np.float32(255)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "m.onnx")
    onnx.save(text_model("(float[n] a, float[n] b) => (float[n] file) { file = Sub(a, b) }"), "two.onnx")
    Image.fromarray(photo(20, 30)).save("k=v.png")
    np.save("x.npy", X)
    np.savez("x.npz", X)
    np.savez("ab.npz", a=np.float32([5]), b=np.float32([3]))
    np.save("one.npy", np.float32([1]))


@pytest.mark.parametrize("given", ["x.npy", "x=x.npy", "x.npz", "k=v.png", "x=k=v.png"])
def test_run_agrees_with_onnxruntime(given):
    assert "[1, 10]" in cli("run", "m.onnx", given, "-o", "new/out.npz")
    (expected,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": X})
    np.testing.assert_allclose(np.load("new/out.npz")["y"], expected, atol=1e-5)
    assert os.listdir("new") == ["out.npz"]


@pytest.mark.parametrize("given, expected", [("ab.npz", 2), ("b=one.npy a=ab.npz", 4)])
def test_run_with_several_inputs(given, expected):
    cli("run", "two.onnx", *given.split(), "-o", "out.npz")
    cli("run", "two.onnx", *given.split(), "-o", "out.npy")
    assert np.load("out.npz")["file"] == np.load("out.npy") == expected


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("missing.onnx x.npy", "does not exist"),
        ("empty.onnx x.npy", "it is empty"),
        ("cut.onnx x.npy", "truncated"),
        ("lfs.onnx x.npy", "Git LFS"),
        ("hf:owner/repo x.npy", "hf:owner/repo/file"),
        ("m.onnx", "missing 'x'"),
        ("m.onnx missing.npy", "does not exist"),
        ("m.onnx input=x.npy", "no input called 'input'"),
        ("m.onnx x.npy x.npy", "given twice"),
        ("m.onnx one.npy", "shape [1]"),
        ("m.onnx double.npy", "float64"),
        ("m.onnx objects.npy", "objects"),
        ("m.onnx cut.npy", "can't be read"),
        ("m.onnx m.onnx", "not a picture"),
        ("m.onnx k=v.png --crop 64", "smaller than the crop"),
        ("m.onnx x.npy --outputs z", "no output called 'z'"),
        ("m.onnx x.npy --device tpu", "no device called 'tpu'"),
        ("m.onnx x.npy --threads 0", "threads is"),
        ("m.onnx x.npz -o x.npz", "overwrite the input"),
        ("m.onnx x.npy -o out.txt", ".npz"),
        ("two.onnx one.npy", "a=FILE b=FILE"),
        ("two.onnx a=k=v.png", "not a grey or RGB picture"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(arguments, cause):
    Path("empty.onnx").touch()
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:999])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:999])
    Path("lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    np.save("double.npy", X.astype(float))
    np.save("objects.npy", np.array([{}]))
    before = sorted(os.listdir())
    printed = cli("run", "-o", "out.npz", *arguments.split(), status=1)
    assert cause in printed and printed.startswith("error: ") and printed.count("To fix:") == 1
    assert sorted(os.listdir()) == before


def test_info():
    printed = cli("info", "m.onnx")
    assert "x  float32  [n, 3, h, w]" in printed and "2,912 (11.6 KB)" in printed
    assert json.loads(cli("info", "m.onnx", "--json"))["ops"]["Conv"] == 2


def test_info_lists_every_unsupported_op_and_escapes_names():
    model = text_model("(float[n] x) => (float[n] y) { [first] a = other.Foo(x)  [second] y = other.Bar(a) }")
    model.graph.node[0].input[0] = model.graph.input[0].name = "x\x1b]0;title\x07\nforged"
    model.producer_name, model.graph.node[1].op_type = "\x9b2J", "Bar\u202e"
    onnx.save(model, "odd.onnx")
    for printed in (cli("info", "odd.onnx", status=1), cli("run", "odd.onnx", status=1)):
        assert all(word in printed for word in ("Foo", "first", "Bar\\u202e", "second"))
        assert printed.replace("\n", "").isprintable() and "\nforged" not in printed


def test_printable_keeps_other_scripts():
    assert printable("été 写真\t\udcff") == "été 写真\\t\\udcff"


def test_redirected_output_in_a_narrow_code_page_escapes_what_it_lacks():
    os.rename("m.onnx", "é写.onnx")
    command, variables = [sys.executable, "-m", "tallow", "info", "é写.onnx"], {"PYTHONIOENCODING": "cp1252"}
    assert b"\xe9\\u5199.onnx" in subprocess.check_output(command, env={**os.environ, **variables})


def test_a_sequence_is_not_saved_as_npy():
    onnx.save(text_model("(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x, x) }"), "list.onnx")
    assert "2 arrays" in cli("run", "list.onnx", "one.npy", "-o", "out.npy", status=1)
    assert not os.path.exists("out.npy")


def test_help_needs_no_extra_and_a_missing_one_is_named():
    blocked = "import sys; sys.modules.update(dict.fromkeys('PIL pyarrow ray wgpu torch filelock'.split()))"
    command = [sys.executable, "-c", f"{blocked}; from tallow.cli import main; main()"]
    helped = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    assert all(f"  {name} " in helped.stdout for name in COMMANDS)
    refused = subprocess.run([*command, "upscale", "k=v.png", "-o", "b.png"], capture_output=True, text=True)
    assert (
        refused.returncode == 1 and "tallow[images]" in refused.stderr and "Traceback" not in refused.stderr
    )


def test_the_manual_names_every_command():
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text("utf-8")
    assert [name for name in COMMANDS if f"`tallow {name}" not in manual] == []
