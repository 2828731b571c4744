"""Makes the files that clients load: `exports.py NAME...`. Both runtimes then run the same bytes."""

import sys
import tempfile
import wave
from pathlib import Path

import numpy as np

FOLDER = Path(sys.prefix, "exports")


def _optimum(kind: str, repo: str, folder: Path) -> None:
    import optimum.onnxruntime
    from transformers import AutoProcessor

    getattr(optimum.onnxruntime, kind).from_pretrained(repo, export=True).save_pretrained(folder)
    AutoProcessor.from_pretrained(repo).save_pretrained(folder)


def sentiment(folder: Path) -> None:
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    _optimum("ORTModelForSequenceClassification", repo, folder)


def flan_t5(folder: Path) -> None:
    _optimum("ORTModelForSeq2SeqLM", "google/flan-t5-small", folder)


def whisper(folder: Path) -> None:
    _optimum("ORTModelForSpeechSeq2Seq", "openai/whisper-tiny", folder)


def sentence_transformer(folder: Path) -> None:
    from sentence_transformers import SentenceTransformer

    SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx").save_pretrained(str(folder))


def reranker(folder: Path) -> None:
    """A flashrank cache with ms-marco-MiniLM-L6-v2 in the place of its default model."""
    from flashrank.Config import default_model, model_file_map

    folder /= default_model
    _optimum("ORTModelForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2", folder)
    (folder / "model.onnx").rename(folder / model_file_map[default_model])


def speech(folder: Path) -> None:
    """Sentences between pauses, for want of a recording."""
    from clients import SENTENCES, speaker

    speak = speaker()
    parts = [part for text in SENTENCES[:5] for part in (speak(text), np.zeros(17000))]
    with wave.open(str(folder / "speech.wav"), "wb") as file:
        file.setparams((1, 2, 22050, 0, "NONE", ""))
        file.writeframes((np.concatenate(parts) * 30000).astype("<i2").tobytes())


def digits(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's digits with a tenth of their pixels missing, and their labels."""
    from sklearn.datasets import load_digits

    (images, labels), rng = load_digits(return_X_y=True), np.random.default_rng(seed)
    chosen = rng.integers(len(images), size=count)
    rows = images[chosen].astype(np.float32)
    rows[rng.random(rows.shape) < 0.1] = np.nan
    return rows, labels[chosen]


def pipeline(folder: Path) -> None:
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows, numbers = digits(2000, seed=1000)
    words = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
    for name, labels, zipmap in (("arrays.onnx", numbers, False), ("dicts.onnx", words[numbers], True)):
        # With pure leaves the votes often tie exactly, and then onnxruntime's rounding picks the label.
        forest = RandomForestClassifier(min_samples_leaf=3, random_state=0)
        fitted = make_pipeline(SimpleImputer(), StandardScaler(), forest).fit(rows, labels)
        (folder / name).write_bytes(to_onnx(fitted, rows[:1], options={"zipmap": zipmap}).SerializeToString())


EXPORTS = {
    export.__name__: export
    for export in (sentiment, flan_t5, whisper, sentence_transformer, reranker, speech, pipeline)
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:  # One that is cut short leaves nothing.
            (partial := Path(scratch, name)).mkdir()
            EXPORTS[name](partial)
            partial.rename(FOLDER / name)
