"""Reports made from spans with chosen times, so that every figure is exact."""

import operator
import random
import threading

import pytest

from tallow.driver import trace
from tallow.driver.trace import CallTag, Renaming, Site, Span, StepReport
from tallow.errors import Origin
from tallow.timing import accounts
from tallow.timing.peaks import Peaks
from tallow.timing.report import Report
from tallow.timing.wording import duration, lines

MS = 1_000_000
HOST, QUEUE = 1, 2
CONV = Origin("conv", "Conv")


def span(phase, begin, end, thread=HOST, tag=None, line=None, name=""):
    return Span(phase, name, begin * MS, end * MS, thread, tag, None, line and Site("/src/app.py", line))


def call_from(line, outer=None):
    tag = CallTag(outer)
    tag.site, tag.thread = Site("/src/app.py", line), HOST
    return tag


def step(begin, end, tag, origin=CONV, thread=QUEUE, flops=10**8, declined=(), phase="kernels"):
    detail = StepReport(0, "direct", (origin,), flops, 10**6, declined, 1, ((0, begin * MS, end * MS),))
    return Span(phase, "Kernel", begin * MS, end * MS, thread, tag, detail)


def queued(line, made, begin, end, **more):
    tag = call_from(line)
    return [span("queued", made, begin, QUEUE, tag), step(begin, end, tag, **more)]


def report_of(spans, wall):
    report = Report()
    report._recording.reported, report._end = list(spans), wall * MS
    report.peaks = {"cpu": Peaks(100, 10, 1)}
    return report


def milliseconds(times):
    return {name: round(seconds * 1e3, 6) for name, seconds in times.items() if seconds}


def test_nested_work_is_taken_out_of_what_holds_it():
    spans = [
        span("plan", 1, 50),
        span("compile", 10, 20),
        span("compile", 15, 40, thread=3),
        step(60, 90, None),
    ]
    assert milliseconds(report_of(spans, 100).phases) == {
        "plan": 19,
        "compile": 30,
        "kernels": 30,
        "unaccounted": 21,
    }


def test_a_wait_goes_to_the_work_that_it_waits_for():
    spans = [
        span("dispatch", 0, 100),
        span("queue wait", 10, 95),
        span("compile", 20, 30, QUEUE),
        step(30, 90, None),
    ]
    expected = {"dispatch": 15, "queue wait": 15, "compile": 10, "kernels": 60}
    assert milliseconds(report_of(spans, 100).phases) == expected


@pytest.mark.parametrize("seed", range(30))
def test_phases_agree_with_a_count_of_every_instant(seed):
    rng = random.Random(seed)
    phases = ["plan", "compile", "queue wait", "kernels", "queued"]
    spans = [
        span(rng.choice(phases), begin, begin + rng.randrange(25), rng.randrange(3))
        for begin in rng.sample(range(-10, 60), 12)
    ]
    expected = dict.fromkeys([*accounts.PHASES, "unaccounted"], 0)
    for instant in range(50):
        active = sorted((s for s in spans if s.begin <= instant * MS < s.end), key=lambda s: s.begin)
        innermost = {s.thread: s for s in active if s.phase not in ("kernels", "queued")}.values()
        choices = [s for s in active if s.phase == "kernels"]
        choices += sorted(innermost, key=lambda s: (s.phase == "queue wait", -s.begin))
        expected[choices[0].phase if choices else "unaccounted"] += 1e-3
    assert accounts.split_phases(spans, 0, 50 * MS) == pytest.approx(expected)


def test_work_is_charged_to_who_queued_it_and_not_to_who_waited():
    spans = [*queued(12, 0, 0, 200), *queued(20, 1, 200, 300), *queued(38, 2, 300, 490)]
    report = report_of([*spans, span("queue wait", 10, 490, line=41, name="result")], 500)
    assert milliseconds(report.by_line) == {
        "/src/app.py:12": 200,
        "/src/app.py:20": 100,
        "/src/app.py:38": 190,
    }
    assert "Line 41 of app.py waited 480 ms for work queued by lines 12 to 38." in report.findings
    assert [round(call.begin - call.made, 6) for call in report.calls] == [0, 0.199, 0.298]


def test_waits_of_a_devices_own_thread_are_nobodys():
    sites = []
    thread = threading.Thread(target=sites.extend, args=(map(operator.call, [trace.caller]),))
    thread.start()
    thread.join()
    assert sites == [None]
    assert report_of([span("queue wait", 0, 9, QUEUE), step(1, 9, None)], 10).waits == []


def test_a_wait_names_only_the_work_that_ran_during_it():
    spans = [
        *queued(1, 0, 0, 5),
        *queued(2, 6, 6, 50),
        *queued(3, 60, 60, 70),
        span("queue wait", 7, 51, line=9),
    ]
    assert report_of(spans, 70).waits[0].charged == (Site("/src/app.py", 2),)


def test_calls_that_share_a_plan_keep_their_own_origins():
    def block(name, begin, end):
        renaming = Renaming(lambda origin: Origin(f"{name}.conv", origin.kind, "/src/net.py", 7))
        return step(begin, end, call_from(1, renaming), thread=HOST)

    report = report_of([block("body.1", 0, 10), block("body.10", 10, 30), block("body.1", 30, 35)], 40)
    assert milliseconds(report.by_name) == {"body.1.conv": 15, "body.10.conv": 20}
    assert (report.time_in("body.1"), report.time_in("body")) == pytest.approx((0.015, 0.035))
    assert (report.steps[0].calls, report.steps[0].gflops) == (2, pytest.approx(0.2 / 0.015))
    assert "Line 1 of app.py waited 35.0 ms in all for work queued by line 7 of net.py." in report.findings


def test_a_loop_on_the_host_is_a_step_for_the_time_outside_its_body():
    loop = span("host steps", 0, 50, name="Loop")._replace(detail=Origin("repeat", "Loop"))
    report = report_of([loop, span("plan", 1, 11), step(20, 45, None, thread=HOST)], 50)
    assert milliseconds(report.by_name) == {"repeat": 15, "conv": 25}
    assert milliseconds(report.phases) == {"host steps": 15, "plan": 10, "kernels": 25}


@pytest.mark.parametrize(
    "helper, stalled", [([(1, 0, 30)], 0), ([(1, 30, 40)], 15), ([], 20)], ids=["idle", "late", "absent"]
)
def test_a_step_is_not_charged_for_a_worker_that_had_no_core(helper, stalled):
    workers = tuple((worker, begin * MS, end * MS) for worker, begin, end in [(0, 0, 40), *helper])
    shared = step(0, 40, None)
    report = report_of([shared._replace(detail=shared.detail._replace(workers=workers, threads=2))], 40)
    assert (report.by_name["conv"], report.steps[0].stalled) == pytest.approx(
        (0.04 - stalled / 1e3, stalled / 1e3)
    )
    assert ("came late" in str(report)) == bool(stalled) and milliseconds(report.phases) == {"kernels": 40}


def test_a_long_report_adds_up_repeated_steps():
    spans = [step(i, i + 1, None, Origin(f"layer{i}", "Conv"), flops=10**7 * (1 + i % 3)) for i in range(60)]
    report = report_of(spans, 60)
    rows = [line.split() for line in str(report).splitlines() if line.endswith("x20")]
    assert [(row[1], row[4], row[7]) for row in rows] == [
        ("layer0", "20.0", "10.0"),
        ("layer1", "20.0", "20.0"),
        ("layer2", "20.0", "30.0"),
    ]
    assert "layer59" in report.text(None) and "x20" not in report.text(None)


@pytest.mark.parametrize("flops, is_over", [(10**7, False), (3 * 10**8, True)])
def test_winograd_above_the_peak_is_explained(flops, is_over):
    ran = step(0, 1, None, flops=flops)
    report = report_of([ran._replace(detail=ran.detail._replace(algorithm="winograd 4x4"))], 1)
    assert ("counted as for a direct sum" in str(report)) == is_over


def test_a_fused_step_is_charged_to_its_heavy_op():
    fused, origins = step(0, 10, None), (Origin("up", "Resize"), CONV, Origin("act", "Relu"))
    report = report_of([fused._replace(detail=fused.detail._replace(origins=origins))], 10)
    assert milliseconds(report.by_name) == {"conv": 10} and set(report.steps[0].origins) == set(origins)


def frame_loop(lag):
    """Pass n submits a call of 10 ms, and reads the result of pass n - lag."""
    spans = []
    for n in range(6):
        spans += queued(5, max(0, 10 * (n - lag)) + 0.1 * (n + 1), 10 * n + 1, 10 * n + 10)
        spans += [span("queue wait", 10 * (n - lag) + 2, 10 * (n - lag) + 10, line=6)] * (n >= lag)
    return " ".join(report_of(spans, 60).findings)


def test_a_loop_that_drains_the_queue_is_told_from_one_that_keeps_it_fed():
    assert "The loop at line 6 of app.py reads back on every pass (6 times)" in frame_loop(lag=0)
    assert "every pass" not in frame_loop(lag=1)


def test_collecting_results_after_a_loop_is_not_reading_on_every_pass():
    spans = [part for n in range(5) for part in queued(5, n, 10 * n + 5, 10 * n + 15)]
    spans += [span("queue wait", 10 * n + 6, 10 * n + 15, line=6) for n in range(5)]
    assert "every pass" not in " ".join(report_of(spans, 60).findings)


@pytest.mark.parametrize(
    "spans, expected",
    [
        (
            [span("compile", 0, 82), step(82, 100, None)],
            "82% of this block was compiling 1 kernel; it won't recur",
        ),
        ([span("plan", 0, 30), span("pack", 30, 50)], "50% of this block was planning"),
        ([span("bind", 0, 10), span("bind", 20, 30)], "20% of this block was binding 2 new sets of sizes"),
        ([span("load", n, n + 1) for n in range(4)], "Models were loaded 4 times"),
        (
            [span("host steps", 0, 40)._replace(detail=Origin("where", "NonZero"))],
            "40% of this block ran in NumPy on the host: where.",
        ),
        ([step(0, 60, None, phase="host steps")], "60% of this block ran in NumPy on the host: conv."),
        (
            [step(0, 90, None, declined=("a reason",))],
            "90% of this block missed a faster path in conv: a reason.",
        ),
        ([step(0, 90, None)], "under a quarter of both the arithmetic peak and the memory peak: conv."),
        ([step(0, 10, None)], "For 90% of this block no device had work"),
        ([], "No kernel ran."),
    ],
)
def test_findings(spans, expected):
    assert expected in "\n".join(report_of(spans, 100).findings)


def test_a_healthy_block_gets_no_complaint():
    findings = report_of([span("compile", 0, 2), step(2, 100, None, flops=9 * 10**9)], 100).findings
    assert findings == ["98% of this block was 1 step of direct, at 92 GFLOP/s and 0.01 GB/s."]


def test_deferred_spans_are_only_made_when_a_recording_is_read():
    made, heard = [], []

    def spans(phase):
        made.append(phase)
        yield span(phase, 0, 1)

    with trace.Recording() as recording:
        trace.report_later(spans, "plan")
        assert made == []
        with trace.listening(heard.append):
            trace.report_later(spans, "bind")
    assert [each.phase for each in heard] == ["bind"]
    assert (
        [each.phase for each in recording.spans()]
        == [each.phase for each in recording.spans()]
        == ["plan", "bind"]
    )


@pytest.mark.parametrize(
    "seconds, text",
    [(0, "0 ns"), (9.9996e-4, "1.00 ms"), (0.09996, "100 ms"), (1.234e-5, "12.3 us"), (4000, "4000 s")],
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_lines_are_grouped_by_file():
    sites = [Site("/a.py", 9), Site("/a.py", 2), None, Site("/b.py", 1)]
    assert lines(sites, in_file="/a.py") == "lines 2 and 9 and line 1 of b.py"
