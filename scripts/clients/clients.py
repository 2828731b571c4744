"""Programs that use published libraries as their users do, and know nothing of tallow.

Each sets its library up and returns `prepare(round)`, which makes that round's inputs and returns the
work to time. Every round has other sizes, as real traffic does. The work returns what the two runtimes
must agree on: arrays within the client's tolerance, and all else exactly.
"""

import functools
import os
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Prepare = Callable[[int], Callable[[], Any]]
SPEECH_VARIABLE = "CLIENTS_SPEECH"
SENTENCES = [
    "The ferry leaves at six.",
    "A kernel is compiled once, and then it runs at every size.",
    "Nobody had told the baker that the bridge was closed for the whole of the morning.",
    "Is it raining?",
    "She wrote down the numbers, checked them twice, and found that the second column did not add up.",
    "Turn left after the old mill and follow the river until you see a red barn.",
    "Thank you for calling.",
    "Most of the library's maps were drawn before the harbour was built, so they show only marsh.",
]
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_MINILM = "Xenova/all-MiniLM-L6-v2"


def rapidocr() -> Prepare:
    import cv2
    from rapidocr_onnxruntime import RapidOCR
    from skimage import data

    engine = RapidOCR()

    def prepare(round: int) -> Callable[[], Any]:
        page = cv2.resize(data.page(), None, fx=2 + round / 5, fy=2 + round / 3)
        return lambda: [text for _, text, _ in engine(page)[0]]

    return prepare


def silero_vad() -> Prepare:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)
    with wave.open(os.environ[SPEECH_VARIABLE]) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")[:: file.getnchannels()] / 32768
        times = np.arange(0, len(samples), file.getframerate() / 16000)
    audio = torch.tensor(np.interp(times, np.arange(len(samples)), samples), dtype=torch.float32)
    return lambda round: lambda: get_speech_timestamps(audio[round * 1111 :], model)


def magika() -> Prepare:
    import skimage
    from magika import Magika

    engine, by_suffix = Magika(), {}
    for package in (np, skimage):
        for path in sorted(Path(package.__file__).parent.rglob("*.*")):
            if path.is_file() and path.suffix != ".pyc":
                by_suffix.setdefault(path.suffix, []).append(path)

    def prepare(round: int) -> Callable[[], Any]:
        paths = [paths[round % len(paths)] for paths in by_suffix.values()][round:]
        return lambda: [str(result.output.label) for result in engine.identify_paths(paths)]

    return prepare


def minilm(file: str) -> Prepare:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    session = onnxruntime.InferenceSession(hf_hub_download(_MINILM, file))
    tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json"))
    tokenizer.enable_padding()  # To the longest of each batch.

    def embed(texts: list[str]) -> np.ndarray:
        rows = [(each.ids, each.attention_mask, each.type_ids) for each in tokenizer.encode_batch(texts)]
        ids, mask, types = np.array(rows, np.int64).transpose(1, 0, 2).copy()
        (hidden,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
        total = (hidden * mask[..., None]).sum(1)
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    def prepare(round: int) -> Callable[[], Any]:
        texts = [" ".join((SENTENCES * 2)[start : start + 1 + (start + round) % 5]) for start in range(8)]
        batches = [[text + " So." * round for text in texts[-count:]] for count in (1, 2, 3, 5, 8)]
        return lambda: list(map(embed, batches))

    return prepare


def _speaker() -> Callable[[str], np.ndarray]:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", _VOICE + end) for end in ("", ".json")))
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda text: np.concatenate([part.audio_float_array for part in voice.synthesize(text, config)])


def piper() -> Prepare:
    speak = _speaker()
    return lambda round: lambda: speak(SENTENCES[round % len(SENTENCES)])


def write_speech(path: Path) -> None:
    """Sentences between pauses, for want of a recording."""
    speak = _speaker()
    parts = [part for text in SENTENCES[:5] for part in (speak(text), np.zeros(17000))]
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 22050, 0, "NONE", ""))
        file.writeframes((np.concatenate(parts) * 30000).astype("<i2").tobytes())


class Client(NamedTuple):
    start: Callable[[], Prepare]
    tolerance: float = 1e-4  # The distance between two vectors, as a share of their length.


CLIENTS = {
    "rapidocr": Client(rapidocr),
    "silero-vad": Client(silero_vad),
    "magika": Client(magika),
    "minilm": Client(functools.partial(minilm, "onnx/model.onnx")),
    # A difference in the last bit moves a value to the next of 256 levels, and that spreads:
    # onnxruntime is up to 0.14 from itself with its optimisations off. This is a cosine of 0.98.
    "minilm-quantised": Client(functools.partial(minilm, "onnx/model_quantized.onnx"), 0.2),
    "piper": Client(piper, 1e-3),
}
