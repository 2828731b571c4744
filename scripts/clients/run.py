"""Runs published onnxruntime clients, unmodified, with `python` and with `tallow exec`, and compares them."""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from clients import CLIENTS, SPEECH_VARIABLE
from exports import FOLDER

HERE = Path(__file__).parent
MAX_HOST_SHARE = 0.05
HEADER = " " * 22 + " onnxruntime      tallow    speed  first round  host steps  results"


def export(name: str) -> None:
    """Exporters print pages of warnings, which matter only if they fail."""
    print(f"Making {FOLDER / name}", flush=True)
    done = subprocess.run([sys.executable, HERE / "exports.py", name], capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
        done.check_returncode()


def largest_error(ours: Any, theirs: Any) -> float:
    """Infinite where anything but the values of arrays differs."""
    if isinstance(theirs, dict):
        values = (np.array(list(each.values())) for each in (ours, theirs))
        return largest_error(*values) if list(ours) == list(theirs) else np.inf
    if isinstance(theirs, np.ndarray) and theirs.dtype.kind != "f":
        return largest_error(ours.tolist(), theirs.tolist())
    if isinstance(theirs, np.ndarray):
        if ours.shape != theirs.shape:
            return np.inf
        distances = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
        return float(np.nan_to_num(distances.max(), nan=np.inf))
    if isinstance(theirs, list):  # An empty result would prove nothing.
        return max(map(largest_error, ours, theirs)) if len(ours) == len(theirs) > 0 else np.inf
    return 0 if ours == theirs else np.inf


def measure(name: str, rounds: int, folder: Path, *, on_tallow: bool) -> dict[str, Any]:
    launcher = ["-c", "from tallow.cli import main; main()", "exec"] if on_tallow else []
    file = folder / "report.pickle"
    subprocess.run([sys.executable, *launcher, HERE / "measure.py", name, str(rounds), file], check=True)
    report = pickle.loads(file.read_bytes())
    assert report["runtime"] == ("tallow.onnxruntime" if on_tallow else "onnxruntime")
    return report


def compare(name: str, arguments: argparse.Namespace, folder: Path) -> bool:
    try:
        for needed in CLIENTS[name].exports:
            if not (FOLDER / needed).exists() and not (needed == "speech" and arguments.speech):
                export(needed)
        theirs, ours = (measure(name, arguments.rounds, folder, on_tallow=each) for each in (False, True))
    except subprocess.CalledProcessError:
        print(f"{name:22}failed, as shown above")
        return False
    error = largest_error(ours["results"], theirs["results"])
    is_same, share = error <= CLIENTS[name].tolerance, ours["host share"]
    before, after = (1000 * np.mean(report["seconds"][1:]) for report in (theirs, ours))
    times = f"{before:9.1f} ms{after:9.1f} ms{before / after:8.2f}x{ours['seconds'][0]:11.2f} s{share:12.1%}"
    verdict = ("same" if is_same else "DIFFERENT") + (f" ({error:.0e})" if error else "")
    print(f"{name:22}{times}  {verdict}", flush=True)
    if error == np.inf:
        print(f"onnxruntime: {theirs['results']}\ntallow: {ours['results']}")
    if arguments.explain:
        print(ours["profile"])
    return is_same and (share < MAX_HOST_SHARE or CLIENTS[name].builds_dicts)


def main() -> int:
    parser = argparse.ArgumentParser("./dev clients", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLIENT", help=f"any of {', '.join(CLIENTS)}")
    parser.add_argument(
        "--rounds", type=int, default=5, help="timed rounds after the first, each on new sizes"
    )
    parser.add_argument("--speech", type=Path, help="a 16-bit WAV file of speech; else Piper speaks one")
    parser.add_argument("--explain", action="store_true", help="show where tallow's time goes")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not set(arguments.names) <= set(CLIENTS):
        parser.error(f"give at least one round, and clients among {', '.join(CLIENTS)}")
    names = arguments.names or list(CLIENTS)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", TRANSFORMERS_VERBOSITY="error")
    if arguments.speech:
        os.environ[SPEECH_VARIABLE] = str(arguments.speech)
    with tempfile.TemporaryDirectory() as folder:
        print(HEADER)
        passed = [compare(name, arguments, Path(folder)) for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
