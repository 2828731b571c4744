import gc
import json
import os
import shutil
import struct
import subprocess
import sys
import types

import gguf
import huggingface_hub
import numpy as np
import pytest
from frontends.onnx import fuzzer
from llm import mutations
from llm.tiny_models import config_of, some_tokens, weights_of, write_folder, write_gguf

import tallow
from tallow import llm
from tallow.driver import snapshots

TOKENS = some_tokens(40)


def logits_of(path, **options):
    with llm.load(path, threads=1, **options) as lm:
        return lm.logits(TOKENS)


@pytest.fixture
def file(tmp_path):
    write_gguf(tmp_path / "m.gguf", kind="Q8_0")
    return tmp_path / "m.gguf"


def test_gguf_shards_open_by_any_of_their_names(file, tmp_path):
    write_gguf(tmp_path / "split.gguf", kind="Q8_0", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("split-*"))
    np.testing.assert_array_equal(logits_of(second), logits_of(file))
    assert llm.load(first, threads=1).name == "split"
    third.unlink()
    with pytest.raises(tallow.ModelError, match=f"{third.name}' is missing"):
        llm.load(first)


def test_a_second_process_plans_packs_and_quantises_nothing(tmp_path):
    program = """
import sys, tallow
from tallow import llm
logits = llm.load(sys.argv[1], threads=1, context=int(sys.argv[2]), quantize="q4_0").logits([1, 2, 3])
stats = tallow.stats()
print(stats.plans, stats.weights_packed, stats.kernels_compiled, "tallow.nn" in sys.modules, logits.sum())
"""

    def start(context):
        return subprocess.check_output([sys.executable, "-c", program, tmp_path, context], text=True).split()

    config = config_of(intermediate_size=192)
    write_folder(tmp_path, config, weights_of(config, seed=int.from_bytes(os.urandom(4))), "bfloat16", 2)
    cold, warm = start("64"), start("200")
    assert cold[0] == "1" and int(cold[1]) >= 8
    assert warm == ["0", "0", "0", "False", cold[4]]


def test_a_changed_model_meets_nothing_stale(tmp_path):
    config = config_of()
    results = [
        logits_of(write_folder(tmp_path, config)),
        logits_of(tmp_path, quantize="q8_0"),
        logits_of(write_folder(tmp_path, config, weights_of(config, seed=1))),
        logits_of(write_folder(tmp_path, config | {"rope_theta": 99.0})),
    ]
    assert len({each.tobytes() for each in results}) == 4


@pytest.mark.skipif(sys.platform == "win32", reason="Windows truncates no mapped file")
def test_the_file_may_be_overwritten_after_loading(file):
    expected, lm = logits_of(file), llm.load(file, threads=1)
    file.write_bytes(b"")
    np.testing.assert_array_equal(lm.logits(TOKENS), expected)
    assert len(list(lm.generate("some text " * 30, 2, ignore_eos=True))) == 2


def test_progress_is_reported_and_a_change_meanwhile_is_an_error(tmp_path):
    def fresh_folder():
        config = config_of()
        return write_folder(tmp_path, config, weights_of(config, seed=int.from_bytes(os.urandom(4))))

    calls = []
    llm.load(fresh_folder(), threads=1, progress=lambda *told: calls.append(told))
    assert len(calls) > 10 and calls == sorted(calls) and calls[-1][1] == calls[-1][2] > calls[-2][1]
    with pytest.raises(tallow.ModelError, match="has been overwritten"):
        llm.load(
            fresh_folder(), threads=1, progress=lambda *_: os.utime(tmp_path / "model.safetensors", (1, 1))
        )


def test_weights_are_resident_once(tmp_path):
    write_gguf(path := tmp_path / "m.gguf", config_of(vocab_size=20_000, tie_word_embeddings=True), "Q8_0")
    llm.load(path, threads=1).close()  # Packing allocates ahead, where a warm start maps just what it needs.
    gc.collect()
    before = tallow.memory().active
    with llm.load(path, threads=1, context=64, parallel=1) as lm:
        lm.logits([1])
        assert 0.9 * path.stat().st_size < tallow.memory().active - before < 1.4 * path.stat().st_size


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Stands in for the hub, whose one repository is tmp_path/hub."""
    asked, cache = [], tmp_path / "cache" / ("a" * 40)

    def download(repo, file, revision):
        asked.append((file, revision))
        if not (tmp_path / "hub" / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        (cache / file).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(tmp_path / "hub" / file, cache / file))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


def test_a_folder_from_the_hub_comes_from_one_commit(tmp_path, downloads):
    folder = write_folder(tmp_path / "hub", shards=2)
    with llm.load("hf:owner/repo@v1", threads=1) as lm:
        np.testing.assert_array_equal(lm.logits(TOKENS), logits_of(folder))
        assert lm.name == "repo" and lm.tokenize("the")
    assert downloads[0] == ("config.json", "v1") and {each[1] for each in downloads[1:]} == {"a" * 40}


def test_a_gguf_from_the_hub(tmp_path, downloads):
    (tmp_path / "hub/q8").mkdir(parents=True)
    write_gguf(path := tmp_path / "hub/q8/m.gguf", kind="Q8_0")
    np.testing.assert_array_equal(logits_of("hf:owner/repo/q8/m.gguf"), logits_of(path))
    with pytest.raises(tallow.ModelError, match=r"name a \.gguf file"):
        llm.load("hf:owner/repo")


@pytest.mark.parametrize("status", [404, 503, None])
def test_a_file_out_of_reach_does_not_pass_for_absent(status, tmp_path, downloads, monkeypatch):
    def download(repo, file, revision):
        if file == "chat_template.jinja":
            (cause := OSError()).response = status and types.SimpleNamespace(status_code=status)
            raise huggingface_hub.errors.LocalEntryNotFoundError("unreached") from cause
        return reached(repo, file, revision)

    write_folder(tmp_path / "hub")
    reached = huggingface_hub.hf_hub_download
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    if status == 404:
        assert llm.load("hf:owner/repo", threads=1).name == "repo"
    else:
        with pytest.raises(tallow.ModelError, match="can't get 'chat_template"):
            llm.load("hf:owner/repo")


def test_no_weights_are_downloaded_for_an_unknown_architecture(tmp_path, downloads):
    write_folder(tmp_path / "hub", config_of("mamba"))
    with pytest.raises(tallow.ModelError, match="'mamba'"):
        llm.load("hf:owner/repo")
    assert len(downloads) == 1


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": ["llama"]}, "architecture"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"hidden_size": "96"}, "hidden_size is '96'"),
        ({"hidden_size": 64}, r"embed_tokens.weight' has the shape \[331, 96\]"),
        ({"num_key_value_heads": 4}, "a divisor"),
        ({"num_hidden_layers": 3}, "no tensor for 'layers.2"),
        ({"num_hidden_layers": 1}, "no place for 9 tensors"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
    ],
    ids=str,
)
def test_bad_configs_are_named(changes, message, tmp_path):
    (write_folder(tmp_path) / "config.json").write_text(json.dumps(config_of() | changes))
    with pytest.raises(tallow.ModelError, match=message):
        llm.load(tmp_path)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("config.json", None, "'config.json' is missing"),
        ("config.json", b"{", "not JSON"),
        ("config.json", b"[]", "JSON object"),
        ("model.safetensors.index.json", None, "safetensors only"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../m.safetensors"}}', "model's folder"),
        ("model.safetensors.index.json", b'{"weight_map": [1]}', "weight_map"),
        ("model-00002-of-00002.safetensors", None, "00002.safetensors' is missing"),
        ("model-00002-of-00002.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("model-00002-of-00002.safetensors", b"\2\0\0\0\0\0\0\0[]", "JSON object"),
    ],
)
def test_bad_folders_are_named(name, content, message, tmp_path):
    path = write_folder(tmp_path, shards=2) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(tallow.ModelError, match=message):
        llm.load(tmp_path)


def test_a_config_with_a_byte_order_mark(tmp_path):
    expected = logits_of(write_folder(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(config_of()), "utf-8-sig")
    np.testing.assert_array_equal(logits_of(tmp_path / "model.safetensors"), expected)


def test_other_weights_in_the_folder_do_not_stand_for_it(tmp_path):
    shutil.copy(write_folder(tmp_path) / "model.safetensors", tmp_path / "tuned.safetensors")
    with pytest.raises(tallow.InputError, match="tuned"):
        llm.load(tmp_path / "tuned.safetensors")


def test_only_text_needs_a_tokenizer(tmp_path):
    (write_folder(tmp_path) / "tokenizer.json").unlink()
    with llm.load(tmp_path, threads=1) as lm:
        assert len(lm.logits(TOKENS)) == len(TOKENS)
        with pytest.raises(tallow.ModelError, match="tokenizer"):
            lm.generate("text")


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: b"", "too short"),
        (lambda data: data[:5000], "ends inside its metadata"),
        (lambda data: data[:-1000], "bytes before the data of 'output.weight'"),
        (lambda data: b"PK" + data, "does not start as a GGUF"),
        (lambda data: data.replace(b"llama", b"bloom"), "architecture 'bloom'"),
        (lambda data: data.replace(b"block_count", b"block_c0unt"), "block_count is missing"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.1.attn_k"), "twice"),
        (lambda data: header(version=1), "version 1"),
        (lambda data: header(version=3 << 24), "big-endian"),
        (lambda data: header(tensors=1 << 60), "tensors, and the limit"),
        (lambda data: header(keys=1) + KEY + struct.pack("<IIQ", 9, 8, 1 << 40), "4,000,000"),
        (lambda data: header(keys=1) + KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 99, "nested"),
    ],
)
def test_bad_gguf_files_are_named(damage, message, file):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(tallow.ModelError, match=message):
        llm.load(file)


def test_an_unknown_type_is_named(tmp_path):
    def edit(writer):
        writer.add_tensor("x", np.zeros((1, 66), np.uint8), raw_dtype=gguf.GGMLQuantizationType.IQ2_XXS)

    write_gguf(tmp_path / "m.gguf", edit=edit)
    with pytest.raises(tallow.ModelError, match=r"(?s)'x' has the type IQ2_XXS.*Q4_K"):
        llm.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"source": "absent.gguf"}, "no file or folder 'absent.gguf'"),
        ({"source": b"GGUF"}, "bytes"),
        ({"source": "hf:owner"}, "hub"),
        ({"quantize": "q3"}, "quantize is 'q3'"),
        ({"quantize": "q4_0"}, "is q8_0 already"),
        ({"context": 0}, "context is 0"),
        ({"parallel": 1.5}, "parallel is 1.5"),
    ],
)
def test_bad_arguments_are_named(options, message, file):
    with pytest.raises(tallow.InputError, match=message):
        llm.load(**{"source": file} | options)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
@pytest.mark.parametrize("limit, message", [("1T", "no tensor for"), ("64G", "137,439.0 MB of memory")])
def test_a_huge_model_is_refused_before_it_is_read(limit, message, tmp_path, monkeypatch):
    entry = {"dtype": "F16", "shape": [1 << 18, 1 << 18], "data_offsets": [0, 1 << 37]}
    described = json.dumps({"x": entry}).encode()
    with open(write_folder(tmp_path) / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(described)) + described)
        file.truncate(file.tell() + (1 << 37))
    monkeypatch.setenv("TALLOW_MEMORY_LIMIT", limit)
    monkeypatch.setattr(snapshots, "_read", lambda file: pytest.fail("it was read"))
    try:
        with pytest.raises(tallow.TallowError, match=message):
            llm.load(tmp_path)
    finally:
        (tmp_path / "model.safetensors").unlink()


def test_what_would_not_fit_in_memory_is_refused(file, monkeypatch):
    monkeypatch.setenv("TALLOW_MEMORY_LIMIT", "100K")
    with pytest.raises(tallow.DeviceError, match=r"the weights of 'm' would take 0\.2 MB"):
        llm.load(file)
    monkeypatch.setenv("TALLOW_MEMORY_LIMIT", "20M")
    with pytest.raises(tallow.DeviceError, match="a context of 100,000 tokens"):
        llm.load(file, context=100_000)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_mutated_files_raise_nothing_but_tallow_errors():
    outcomes, findings = fuzzer.fuzz(0, 50, grace=8, seeds=mutations.make_seeds())
    assert not findings, "\n".join(f"case {number}: {detail}" for number, detail in findings.items())
    assert min(outcomes["ran"], outcomes["refused at load"]) > 5
