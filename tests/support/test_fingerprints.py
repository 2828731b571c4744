"""The caches on disk, while a copy of the package is edited."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tallow
from tallow.support import fingerprints

LARGEST = """
import sys, tallow
from tallow.support import fingerprints
fingerprints.package_digest()
exec(sys.argv[1])
print(tallow.tensor([[1.0, 3.0]]).max(1).item())
"""


@pytest.fixture
def package(tmp_path):
    return Path(shutil.copytree(Path(tallow.__file__).parent, tmp_path / "tallow"))


def fingerprint(package, monkeypatch):
    monkeypatch.setattr(fingerprints, "_PACKAGE", str(package))
    monkeypatch.setattr("tallow.support.IMPORTED_AT", float("inf"))
    monkeypatch.setattr(
        fingerprints, "digest", getattr(fingerprints.digest, "__wrapped__", fingerprints.digest)
    )
    return fingerprints.package_digest.__wrapped__()


def test_every_folder_and_kind_of_file_counts(package, monkeypatch):
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    seen = [fingerprint(package, monkeypatch)]
    for path in {(path.parent, path.suffix): path for path in files}.values():
        with path.open("ab") as file:
            file.write(b"\n")
        seen.append(fingerprint(package, monkeypatch))
    (package / "backend.py").rename(package / "backend2.py")
    seen.append(fingerprint(package, monkeypatch))
    assert len(set(seen)) == len(seen) > 20 and None not in seen


def test_bytecode_does_not_count_and_a_package_without_its_code_has_no_fingerprint(package, monkeypatch):
    before = fingerprint(package, monkeypatch)
    shutil.rmtree(package / "driver" / "__pycache__", ignore_errors=True)
    assert fingerprint(package, monkeypatch) == before
    (package / "__init__.py").unlink()
    assert fingerprint(package, monkeypatch) is None


def test_an_edit_outside_the_back_end_reaches_the_machine_code(package):
    def launch(first="pass"):
        environment = os.environ | {"PYTHONPATH": str(package.parent)}
        command = [sys.executable, "-B", "-c", LARGEST, first]
        return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    path = package / "ops" / "reductions.py"
    original, edit = path.read_text(), "\nneutral_element = lambda kind, dtype: dtype.type(100)\n"
    assert launch() == 3
    path.write_text(original + edit)
    assert launch() == 100

    # What a process makes after an edit under it is not filed under the code that it began with.
    path.write_text(original + "\n")
    assert launch(f"open({str(path)!r}, 'a').write({edit!r})") == 100
    path.write_text(original + "\n")
    assert launch() == 3
