"""Runs published onnxruntime clients, unmodified, with `python` and with `tallow exec`, and compares them."""

import argparse
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from clients import CLIENTS, SPEECH_VARIABLE

HERE = Path(__file__).parent
# These would bring a second OpenCV, and a torchaudio with a torch of its own.
WITHOUT_DEPENDENCIES = {
    "rapidocr_onnxruntime": "rapidocr-onnxruntime==1.4.4",
    "silero_vad": "silero-vad==6.3",
    "magika": "magika==1.0.3",
    "piper": "piper-tts==1.8.0",
}
DEPENDENCIES = {
    "cv2": "opencv-python-headless",
    "dotenv": "python-dotenv",
    "tokenizers": "tokenizers==0.23.3",
    "yaml": "PyYAML",
    **{name: name for name in ("pyclipper", "shapely", "six", "tqdm")},
}
MOST_HOST_SHARE = 0.05
HEADER = " " * 18 + " onnxruntime      tallow    speed  first round  host steps  results"


def install() -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    alone = ["--no-deps", "--ignore-requires-python"]  # rapidocr declares Python below 3.13.
    for packages, options in ((WITHOUT_DEPENDENCIES, alone), (DEPENDENCIES, [])):
        if missing := [
            package for module, package in packages.items() if not importlib.util.find_spec(module)
        ]:
            subprocess.run([*pip, *options, *missing], check=True)


def largest_error(ours: Any, theirs: Any) -> float:
    """Infinite where anything but the values of arrays differs."""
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
        theirs, ours = (measure(name, arguments.rounds, folder, on_tallow=each) for each in (False, True))
    except subprocess.CalledProcessError:
        print(f"{name:18}failed, as shown above")
        return False
    error = largest_error(ours["results"], theirs["results"])
    is_same, share = error <= CLIENTS[name].tolerance, ours["host share"]
    before, after = (1000 * np.mean(report["seconds"][1:]) for report in (theirs, ours))
    times = f"{before:9.1f} ms{after:9.1f} ms{before / after:8.2f}x{ours['seconds'][0]:11.2f} s{share:12.1%}"
    verdict = ("same" if is_same else "DIFFERENT") + (f" ({error:.0e})" if error else "")
    print(f"{name:18}{times}  {verdict}", flush=True)
    if error == np.inf:
        print(f"onnxruntime: {theirs['results']}\ntallow: {ours['results']}")
    if arguments.explain:
        print(ours["profile"])
    return is_same and share < MOST_HOST_SHARE


def main() -> int:
    parser = argparse.ArgumentParser("./dev clients", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLIENT", help=f"any of {', '.join(CLIENTS)}")
    parser.add_argument(
        "--rounds", type=int, default=5, help="timed rounds after the first, each on new sizes"
    )
    parser.add_argument("--speech", type=Path, help="a 16-bit WAV file for silero-vad; else Piper speaks one")
    parser.add_argument("--explain", action="store_true", help="show where tallow's time goes")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not set(arguments.names) <= set(CLIENTS):
        parser.error(f"give at least one round, and clients among {', '.join(CLIENTS)}")
    names = arguments.names or list(CLIENTS)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    install()
    with tempfile.TemporaryDirectory() as folder:
        os.environ[SPEECH_VARIABLE] = speech = str(arguments.speech or Path(folder, "speech.wav"))
        if "silero-vad" in names and not arguments.speech:
            script = "import clients, sys; clients.write_speech(sys.argv[1])"
            subprocess.run([sys.executable, "-c", script, speech], cwd=HERE, check=True)
        print(HEADER)
        passed = [compare(name, arguments, Path(folder)) for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
