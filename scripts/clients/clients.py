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
from exports import FOLDER, digits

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


def _speech() -> np.ndarray:
    """At 16 kHz."""
    with wave.open(os.environ.get(SPEECH_VARIABLE) or str(FOLDER / "speech/speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")[:: file.getnchannels()] / 32768
        times = np.arange(0, len(samples), file.getframerate() / 16000)
    return np.interp(times, np.arange(len(samples)), samples).astype(np.float32)


def _texts(round: int) -> list[str]:
    texts = [" ".join((SENTENCES * 2)[start : start + 1 + (start + round) % 5]) for start in range(8)]
    return [text + " So." * round for text in texts]


def silero_vad() -> Prepare:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(_speech())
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
        batches = [_texts(round)[-count:] for count in (1, 2, 3, 5, 8)]
        return lambda: list(map(embed, batches))

    return prepare


def speaker() -> Callable[[str], np.ndarray]:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", _VOICE + end) for end in ("", ".json")))
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda text: np.concatenate([part.audio_float_array for part in voice.synthesize(text, config)])


def piper() -> Prepare:
    speak = speaker()
    return lambda round: lambda: speak(SENTENCES[round % len(SENTENCES)])


def optimum_sentiment() -> Prepare:
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import AutoTokenizer

    model = ORTModelForSequenceClassification.from_pretrained(FOLDER / "sentiment")
    tokenizer = AutoTokenizer.from_pretrained(FOLDER / "sentiment")
    return lambda round: (
        lambda: model(**tokenizer(_texts(round), padding=True, return_tensors="pt")).logits.numpy()
    )


def _generated(model: Any, inputs: Any) -> list[Any]:
    """The tokens, and the logits that chose each, of greedy decoding with the KV cache."""
    result = model.generate(**inputs, max_new_tokens=32, return_dict_in_generate=True, output_logits=True)
    return [result.sequences.tolist(), [step.numpy() for step in result.logits]]


def optimum_flan_t5() -> Prepare:
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    model = ORTModelForSeq2SeqLM.from_pretrained(FOLDER / "flan_t5")
    tokenizer = AutoTokenizer.from_pretrained(FOLDER / "flan_t5")

    def prepare(round: int) -> Callable[[], Any]:
        prompts = [f"Translate to German: {text}" for text in _texts(round)[:2]]
        return lambda: _generated(model, tokenizer(prompts, padding=True, return_tensors="pt"))

    return prepare


def optimum_whisper() -> Prepare:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    model = ORTModelForSpeechSeq2Seq.from_pretrained(FOLDER / "whisper")
    processor, audio = AutoProcessor.from_pretrained(FOLDER / "whisper"), _speech()

    def prepare(round: int) -> Callable[[], Any]:
        inputs = processor(
            audio[round * 8000 :], sampling_rate=16000, return_attention_mask=True, return_tensors="pt"
        )
        return lambda: _generated(model, {**inputs, "language": "en"})

    return prepare


def sentence_transformers() -> Prepare:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(FOLDER / "sentence_transformer"), backend="onnx")
    return lambda round: lambda: model.encode(_texts(round) + SENTENCES, batch_size=5)


def fastembed() -> Prepare:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(_MINILM, PoolingType.MEAN, True, ModelSource(hf=_MINILM), dim=384)
    model = TextEmbedding(_MINILM, cache_dir=str(FOLDER / "fastembed"))
    return lambda round: lambda: list(model.embed(_texts(round) + SENTENCES, batch_size=5))


def flashrank() -> Prepare:
    from flashrank import Ranker, RerankRequest

    ranker = Ranker(cache_dir=str(FOLDER / "reranker"), log_level="WARNING")

    def rerank(round: int) -> Any:
        passages = [{"id": index, "text": text} for index, text in enumerate(_texts(round))]
        ranked = ranker.rerank(RerankRequest("When does the ferry leave?", passages))
        return [[each["id"] for each in ranked], np.array([each["score"] for each in ranked])]

    return lambda round: lambda: rerank(round)


def faster_whisper_vad() -> Prepare:
    from faster_whisper.vad import VadOptions, get_speech_timestamps

    audio, options = _speech(), VadOptions(min_silence_duration_ms=300)
    return lambda round: lambda: get_speech_timestamps(audio[round * 1111 :], options)


def scikit_learn(file: str) -> Prepare:
    import onnxruntime

    session = onnxruntime.InferenceSession(FOLDER / "pipeline" / file)

    def prepare(round: int) -> Callable[[], Any]:
        batches = [digits(count, round)[0] for count in (1, 10 + round, 5000 + round)]
        return lambda: [session.run(None, {"X": rows}) for rows in batches]

    return prepare


class Client(NamedTuple):
    start: Callable[[], Prepare]
    tolerance: float = 1e-4  # The distance between two vectors, as a share of their length.
    exports: tuple[str, ...] = ()  # What it needs exports.py to have made.
    builds_dicts: bool = False  # A Python dict for each row is a host step on any runtime.


CLIENTS = {
    "rapidocr": Client(rapidocr),
    "silero-vad": Client(silero_vad, exports=("speech",)),
    "magika": Client(magika),
    "minilm": Client(functools.partial(minilm, "onnx/model.onnx")),
    # A difference in the last bit moves a value to the next of 256 levels, and that spreads:
    # onnxruntime is up to 0.14 from itself with its optimisations off. This is a cosine of 0.98.
    "minilm-quantised": Client(functools.partial(minilm, "onnx/model_quantized.onnx"), 0.2),
    "piper": Client(piper, 1e-3),
    "optimum-sentiment": Client(optimum_sentiment, exports=("sentiment",)),
    "optimum-flan-t5": Client(optimum_flan_t5, exports=("flan_t5",)),
    "optimum-whisper": Client(optimum_whisper, exports=("whisper", "speech")),
    "sentence-transformers": Client(sentence_transformers, exports=("sentence_transformer",)),
    "fastembed": Client(fastembed),
    "flashrank": Client(flashrank, exports=("reranker",)),
    "faster-whisper-vad": Client(faster_whisper_vad, exports=("speech",)),
    "scikit-learn": Client(functools.partial(scikit_learn, "arrays.onnx"), exports=("pipeline",)),
    "scikit-learn-zipmap": Client(
        functools.partial(scikit_learn, "dicts.onnx"), exports=("pipeline",), builds_dicts=True
    ),
}
