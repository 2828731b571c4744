import os
import sys

import pytest
from toy_schedules import run_python

from tallow.driver import kernel_cache


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TALLOW_CACHE_DIR", str(tmp_path))


def test_a_second_process_compiles_nothing_and_damage_is_rebuilt():
    def launch():
        code = """
            assert (executable(chain(2)).bind((3,)).run([ramp(3)])[0] == ramp(3) + 2).all()
            print(tallow.stats().kernels_compiled, tallow.stats().kernels_loaded)
        """
        done = run_python(code, TALLOW_LOG="kernels")
        return done.stdout.split(), done.stderr

    assert launch()[0] == ["1", "0"]
    counts, log = launch()
    assert counts == ["0", "1"] and "loaded Add()" in log and "compiled" not in log
    (entry,) = (entry for entry in kernel_cache.entries() if entry.description.startswith("Add()"))
    entry.path.write_bytes(entry.path.read_bytes()[:-9])
    counts, log = launch()
    assert counts == ["1", "0"] and "damaged" in log


def test_an_edit_costs_a_compile_only_if_it_changes_the_code(tmp_path):
    def launch(comment, addend):
        (tmp_path / "edited.py").write_text(f"""
from toy_schedules import *
class Edited(XToY):  # {comment}
    def emit(self, job):
        x, y = job.arguments.x, job.arguments.y
        y[job.index] = x[job.index] + {addend}
""")
        code = f"""
            sys.path.append({str(tmp_path)!r})
            from edited import Edited
            plan = executable([step(Edited(), vector("input", 0), vector("output", 0))])
            print(plan.bind((1,)).run([ramp(1)])[0][0], tallow.stats().kernels_compiled)
        """
        return run_python(code, PYTHONDONTWRITEBYTECODE="1").stdout.split()

    assert [launch("a", 1.0), launch("b", 1.0), launch("b", 2.0)] == [
        ["1.0", "1"],
        ["1.0", "0"],
        ["2.0", "1"],
    ]


def test_every_changed_byte_and_a_swapped_file_are_noticed():
    kernel_cache.write("a", "first", b"code\nmore")
    assert kernel_cache.read("a") == b"code\nmore"
    (entry,) = kernel_cache.entries()
    good = entry.path.read_bytes()
    for at in range(len(good)):
        entry.path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        with pytest.raises(kernel_cache.Miss, match="damaged"):
            kernel_cache.read("a")
    entry.path.write_bytes(good)
    entry.path.rename(entry.path.with_stem("b"))
    with pytest.raises(kernel_cache.Miss, match="damaged"):
        kernel_cache.read("b")


@pytest.mark.skipif(sys.platform == "win32", reason="about POSIX permissions")
def test_code_that_others_could_have_written_is_not_loaded():
    kernel_cache.write("a", "first", b"code")
    assert kernel_cache.folder().stat().st_mode & 0o077 == 0
    kernel_cache.entries()[0].path.chmod(0o666)
    with pytest.raises(kernel_cache.Miss, match="another user"):
        kernel_cache.read("a")


def test_an_unusable_folder_only_misses():
    kernel_cache.folder().write_text("a file in the way")
    kernel_cache.write("a", "first", b"code")
    with pytest.raises(kernel_cache.Miss):
        kernel_cache.read("a")
    assert (kernel_cache.entries(), kernel_cache.clear()) == ([], 0)


def test_the_oldest_are_evicted_and_clear_spares_other_files(monkeypatch, capsys):
    monkeypatch.setenv("TALLOW_CACHE_LIMIT", "8K")
    monkeypatch.setenv("TALLOW_LOG", "kernels")
    for number in range(20):
        kernel_cache.write(str(number), f"kernel {number}", bytes(1100))
        os.utime(kernel_cache.folder() / f"{number}.kernel", (number, number))
    assert [entry.description for entry in kernel_cache.entries()] == [f"kernel {n}" for n in range(14, 20)]
    assert "evicted kernel 0 " in capsys.readouterr().err
    (kernel_cache.folder() / "notes.txt").write_text("mine")
    assert kernel_cache.clear() == 6
    assert [path.name for path in kernel_cache.folder().iterdir()] == ["notes.txt"]
