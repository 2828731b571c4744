"""Times each operator alone beside onnxruntime, outputs checked, and lists the worst ratios."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from operator_cases import Case, Input, all_cases

import tallow
from tallow.bench.comparison import relative_error
from tallow.frontends.onnx.registry import all_importers
from tallow.support.settings import thread_count

RANDOM = ("Random", "Bernoulli", "Multinomial")
MAX_ERROR = 1e-4


class Result(NamedTuple):
    case: Case
    ours: float
    theirs: float

    def __str__(self) -> str:
        times = f"{self.ours * 1e3:.3g} | {self.theirs * 1e3:.3g}"
        return f"| `{self.case}` | {times} | {self.ours / self.theirs:.2f} |"


def build(case: Case, symbolic: bool) -> tuple[bytes, dict[str, np.ndarray]]:
    random, feeds, constants, declared = np.random.default_rng(0), {}, [], []
    names = ["" if given is None else f"x{at}" for at, given in enumerate(case.inputs)]
    for name, given in zip(names, case.inputs, strict=True):
        if isinstance(given, Input):
            array = np.asarray(given.make(random)).astype(given.dtype).reshape(given.shape)
            if given.is_fed:
                feeds[name], type_ = array, helper.np_dtype_to_tensor_dtype(array.dtype)
                shape = [f"n{size}" if symbolic and size > 4 else size for size in array.shape]
                declared.append(helper.make_tensor_value_info(name, type_, shape))
                continue
        if given is not None:
            constants.append(numpy_helper.from_array(array if isinstance(given, Input) else given, name))
    domain, _, op = case.op.rpartition(".")
    results = [f"y{at}" for at in range(case.outputs)]
    attributes = case.attributes | ({"opset": 13} if op == "QLinearSoftmax" else {})
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], op, declared, [onnx.ValueInfoProto(name=y) for y in results], constants)
    opsets = {"": case.opset} | ({domain: 3 if domain == "ai.onnx.ml" else 1} if domain else {})
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString(), feeds


def best_time(run: Callable[[], Any], seconds: float) -> float:
    run()  # A first call could use up the time.
    laps: list[float] = []
    while len(laps) < 3 or sum(laps) < seconds:
        began = time.perf_counter()
        run()
        laps.append(time.perf_counter() - began)
    return min(laps)


def differs(case: Case, found: list[Any], expected: list[Any]) -> bool:
    for got, wanted in zip(found, expected, strict=True):
        if not isinstance(wanted, np.ndarray) or wanted.dtype.hasobject:
            if not np.array_equal(got, wanted):
                return True
        elif got.shape != wanted.shape:
            return True
        elif wanted.dtype.itemsize == 1 and ("Quantize" in case.op or "QLinear" in case.op):
            if np.abs(got.astype(int) - wanted).max() > 1:  # Either may round a tie the other way.
                return True
        elif not case.op.startswith(RANDOM):
            allowed = MAX_ERROR * (20 if wanted.dtype == np.float16 else 1)
            if not relative_error([got], [wanted]) <= allowed:
                return True
    return False


def measure(case: Case, threads: int, seconds: float, symbolic: bool) -> Result | None:
    """None if onnxruntime lacks the case."""
    data, feeds = build(case, symbolic)
    model = tallow.load(data, "cpu", threads=threads)
    found, ours = list(model.run(feeds).values()), best_time(lambda: model.run(feeds), seconds)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    try:  # Its threads spin between calls, so it only exists while it is timed.
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return None
    if differs(case, found, session.run(None, feeds)):
        raise ArithmeticError("the results differ")
    return Result(case, ours, best_time(lambda: session.run(None, feeds), seconds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that picks cases")
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--seconds", type=float, default=0.02, help="for each runtime and case")
    parser.add_argument("--worst", type=int, default=10, help="how many ratios to list")
    parser.add_argument(
        "--floor", type=float, default=100, help="list only what takes over so many microseconds"
    )
    parser.add_argument(
        "--symbolic", action="store_true", help="declare the inputs' sizes above 4 as dynamic"
    )
    parser.add_argument("--missing", action="store_true", help="only name the operators that have no case")
    arguments = parser.parse_args()
    if arguments.missing:
        known = {".".join(filter(None, key)) for key, each in all_importers().items() if each.runs != "plan"}
        print(*sorted(known - {case.op for case in all_cases()}), sep="\n")
        return 0
    results, failed, threads = [], False, thread_count(arguments.threads)
    for case in all_cases():
        if re.search(arguments.pattern, str(case)):
            try:
                result = measure(case, threads, arguments.seconds, arguments.symbolic)
            except Exception as error:
                print(f"{case}: {error}", file=sys.stderr)
                failed = True
            else:
                results += [result] if result else []
                if not result:
                    print(f"{case}: onnxruntime has no kernel", file=sys.stderr)
    ratios = np.array([result.ours / result.theirs for result in results])
    listed = [result for result in results if result.ours * 1e6 > arguments.floor]
    listed.sort(key=lambda result: result.theirs / result.ours)
    print(
        "| Case | tallow, ms | onnxruntime, ms | Ratio |\n|---|--:|--:|--:|",
        *listed[: arguments.worst],
        sep="\n",
    )
    if results:
        slow = sum(result.ours > 1.5 * result.theirs for result in listed)
        print(f"\nMedian ratio of {len(results)} cases: {np.median(ratios):.2f}.", end=" ")
        print(f"Over 1.5, and over {arguments.floor:g} us: {slow}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
