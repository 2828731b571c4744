"""Reports of real calls. Their times vary, so only what must hold at any speed is checked."""

import json
import sys
import threading
import time

import numpy as np
import onnx
import pytest
from small_models import declared, image, model_of
from user_files import classifier, cli

import tallow
from tallow.driver import trace

FEEDS = {"x": image(1, 32, 32)}


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def test_explain_runs_once_and_accounts_for_the_call(model_file):
    model = tallow.load(model_file, threads=1)
    began = time.perf_counter()
    cold = model.explain(FEEDS)
    outside = time.perf_counter() - began
    warm = model.explain(FEEDS)
    assert 0 < cold.wall <= outside and cold.load == warm.load > 0
    assert all(cold.phases[phase] > 0 for phase in ("plan", "bind", "pack", "kernels"))
    assert not any(warm.phases[phase] for phase in ("plan", "compile", "cache load", "bind", "pack"))
    for report in (cold, warm):
        assert sum(report.phases.values()) == pytest.approx(report.wall) and min(report.phases.values()) >= 0
        assert sum(step.seconds for step in report.steps) == pytest.approx(report.phases["kernels"])
        np.testing.assert_array_equal(report.outputs["y"], model.run(FEEDS)["y"])
    assert trace.listeners == []


def test_steps_say_what_they_are(model_file):
    steps = {
        step.name: step for step in tallow.load(model_file, threads=1, winograd=False).explain(FEEDS).steps
    }
    assert [origin.name for origin in steps["body"].origins] == ["body", "body_relu"]
    assert steps["body"].flops == pytest.approx(2 * 16 * 16 * 16 * 16 * 9, rel=0.01)  # And the Relu.
    assert steps["body"].traffic >= 2 * 4 * 16 * 16 * 16
    assert "Winograd" in " ".join(steps["body"].declined) and "winograd" not in steps["body"].algorithm


def test_host_steps_are_shown():
    model = model_of([("Unique", "x", "y", {})], [declared("x", ["n"])], [declared("y", [None])])
    report = tallow.load(model, threads=1).explain({"x": np.float32([1, -1, 2])})
    assert report.phases["host steps"] > 0
    assert "Unique" in json.dumps(report.to_dict()["steps"]) and "Unique" in str(report)


def test_explain_leaves_out_other_threads(model_file):
    model = tallow.load(model_file, threads=1)

    class Intruding:
        def __array__(self, *args, **kwargs):
            other = threading.Thread(target=model.run, args=(FEEDS,))
            other.start()
            other.join()
            return FEEDS["x"]

    assert len(model.explain({"x": Intruding()}).calls) == 1


def test_an_error_comes_through_and_ends_the_recording(model_file):
    with pytest.raises(tallow.InputError, match="no input called"):
        tallow.load(model_file).explain({"wrong": FEEDS["x"]})
    with pytest.raises(ZeroDivisionError), tallow.profile() as report:
        print(1 / 0)
    assert trace.listeners == [] and trace.tag.get() is None and report.steps == []


def test_a_profile_is_read_after_its_block_and_used_once():
    with tallow.profile() as report:
        for figure in ("wall", "phases"):
            with pytest.raises(tallow.InputError, match="not finished"):
                getattr(report, figure)
    with pytest.raises(tallow.InputError, match="has been used"), report:
        pass
    assert "No kernel ran" in str(report)


def test_queued_calls_are_charged_to_the_lines_that_made_them(model_file):
    model, gate = tallow.load(model_file, threads=1), threading.Event()
    model.run(FEEDS)
    with tallow.profile() as report:
        model.device.enqueue(lambda interrupt: gate.wait())
        known_size = next_line()
        model.submit(FEEDS)
        new_size = next_line()
        pending = model.submit({"x": image(1, 9, 9)})
        with pytest.raises(tallow.TimedOutError):
            waiter = next_line()
            pending.result(0.01)
        gate.set()
    assert set(report.by_line) == {known_size, new_size}
    assert "{}:{}".format(*report.waits[0].site) == waiter
    assert report.phases["queue wait"] > 0 and report.phases["bind"] > 0
    assert [call.queued for call in report.calls] == [True] * 3


def test_the_chrome_trace_has_lanes_and_flows(model_file, tmp_path):
    model = tallow.load(model_file, threads=1)
    with tallow.profile() as report:
        model.run(FEEDS)
        for _ in range(3):
            model.submit(FEEDS)
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {"host", "queue", "worker 0"} <= set(tracks.values())
    assert [tracks[event["tid"]] for event in events if event["name"] == "body"] == ["worker 0"] * 4
    starts, ends = ({event["id"]: event for event in events if event["ph"] == kind} for kind in "sf")
    assert len(starts) == 3
    for number, start in starts.items():
        assert (tracks[start["tid"]], tracks[ends[number]["tid"]]) == ("host", "queue")
        assert start["ts"] <= ends[number]["ts"]


def test_the_command_writes_every_format(model_file, tmp_path):
    files = {option: tmp_path / f"out.{option}" for option in ("html", "trace", "json")}
    printed = cli(
        "explain", model_file, *[word for option, path in files.items() for word in (f"--{option}", path)]
    )
    assert "assuming n = 1, h = 224, w = 224" in printed and "first call" in printed
    assert "Conv+Relu" in printed and "GFLOP/s" in printed
    saved = json.loads(files["json"].read_text())
    assert saved["version"] == 1 and "unaccounted" in saved["phases"] and saved["peaks"]["cpu"]["gflops"] > 0
    assert saved["steps"][0]["flops"] == pytest.approx(2 * 112 * 112 * 16 * 27, rel=0.1)
    assert json.loads(files["trace"].read_text())["traceEvents"] and "<canvas" in files["html"].read_text()


def test_names_cannot_drive_the_terminal(tmp_path):
    model = classifier()
    model.graph.node[0].name = "a\x1b[2J\nb\u202e"
    onnx.save(model, path := tmp_path / "m.onnx")
    for text in (
        cli("explain", path, "--first", "--shape", "1,3,8,8"),
        str(tallow.load(path).explain(FEEDS)),
    ):
        assert r"a\x1b[2J\nb\u202e" in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--shape", "z=1,3,8,8"], "no input called 'z'"),
        (["--shape", "1,4,8,8"], "has shape [1, 4, 8, 8]"),
        (["--shape", "9999999,3,999999,9999"], "bytes of memory"),
        (["--inputs", "{model}"], "not an .npz file"),
        (["--json", "{model}"], "would overwrite the input"),
        (["--first", "--shape", "1,3,8,8", "--html", "{model}/page.html"], "can't write"),
    ],
)
def test_the_command_refuses_clearly(model_file, arguments, message):
    assert message in cli(
        "explain", model_file, *[word.format(model=model_file) for word in arguments], status=1
    )


def test_work_that_ran_before_a_block_is_not_charged_to_it(model_file):
    model = tallow.load(model_file, threads=1)
    model.run(FEEDS)
    with tallow.profile() as outer:
        pending = model.submit(FEEDS)
        while not pending.done():
            time.sleep(0.001)
        with tallow.profile() as inner:
            pending.result()
    assert outer.steps and not inner.steps
