"""Times 500-tree forests from scikit-learn, XGBoost and LightGBM beside onnxruntime, on 1 and 10,000 rows."""

from __future__ import annotations

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx

from tallow.bench.comparison import Benchmark
from tallow.bench.peers import PEERS, BenchmarkTask
from tallow.frontends.onnx import describe
from tallow.support.settings import thread_count

FEATURES, TRAINING_ROWS, BATCHES = 30, 5000, (1, 10_000)


def _data(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Features, and a noisy amount that depends on ten of them."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, FEATURES), np.float32)
    amount = x[:, :6] @ np.linspace(0.2, 1, 6) + x[:, 6] * x[:, 7] + np.sin(2 * x[:, 8]) + np.abs(x[:, 9])
    return x, amount + random.standard_normal(rows) / 2


def _scikit_learn(kind: str, x: np.ndarray, y: np.ndarray, **options: object) -> onnx.ModelProto:
    from skl2onnx import to_onnx
    from sklearn import ensemble

    return to_onnx(getattr(ensemble, kind)(random_state=0, n_jobs=-1, **options).fit(x, y), x[:1])


def _boosted(library: str, booster: object) -> onnx.ModelProto:
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    declared = [("X", FloatTensorType([None, FEATURES]))]
    return getattr(onnxmltools, f"convert_{library}")(booster, initial_types=declared)


def _build(name: str, trees: int) -> onnx.ModelProto:
    """Each with its exporter's defaults, so that classifiers but XGBoost's return a dict for each row."""
    x, amount = _data(TRAINING_ROWS, 0)
    if name == "forest-classifier":
        return _scikit_learn("RandomForestClassifier", x, np.digitize(amount, [0, 1.5]), n_estimators=trees)
    if name == "forest-regressor":
        return _scikit_learn("RandomForestRegressor", x, amount, n_estimators=trees, max_depth=10)
    if name == "xgboost":
        import xgboost

        return _boosted(name, xgboost.XGBClassifier(n_estimators=trees).fit(x, amount > 1))
    import lightgbm

    return _boosted(name, lightgbm.LGBMClassifier(n_estimators=trees, verbose=-1).fit(x, (amount > 1) * 1))


NAMES = ("forest-classifier", "forest-regressor", "xgboost", "lightgbm")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--trees", type=int, default=500)
    parser.add_argument("--threads", type=int, help="default: every core")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each runtime's turn in a round")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / ".cache" / "benchmarks")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("| Model | Rows | tallow | onnxruntime | Speedup | tallow's error |\n|---|--:|--:|--:|--:|--:|")
    failed = False
    with Benchmark([PEERS["onnxruntime"]]) as contest:
        for name in arguments.models:
            if not (path := arguments.folder.resolve() / f"{name}-{arguments.trees}.onnx").exists():
                onnx.save(_build(name, arguments.trees), unfinished := path.with_suffix(".part"), "protobuf")
                unfinished.replace(path)
            outputs = [info.name for info in describe(path).outputs]
            for rows in BATCHES:
                task = BenchmarkTask(path, {"X": _data(rows, 1)[0]}, outputs, thread_count(arguments.threads))
                result = contest.run(task, arguments.rounds, arguments.seconds, path)
                ours, theirs = result.entries.values()
                if not (ours.timing and theirs.timing and (speedup := result.speedup())):
                    print(f"{name} on {rows} rows: {ours.problem or theirs.problem}", file=sys.stderr)
                    failed = True
                    continue
                times = " | ".join(f"{entry.timing.median * 1e3:.4g}" for entry in (ours, theirs))
                ratio = "{:.2f} ({:.2f} to {:.2f})".format(*speedup[1])
                print(f"| `{name}` | {rows:,} | {times} | {ratio} | {ours.error:.0e} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
