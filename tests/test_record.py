"""scripts/record.py, on a copy of the project whose source is edited."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def replace_everywhere(folder, old, new):
    paths = [path for path in folder.rglob("*.py") if old in path.read_text("utf-8")]
    assert paths
    for path in paths:
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_renaming_leaves_the_record_unchanged_and_other_code_does_not(tmp_path):
    for name in ("src", "scripts", "benchmarks", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ("init -q", "add .", "commit -qm first"):
        subprocess.run([*git, *command.split()], cwd=tmp_path, check=True)

    def compared():
        command = ["scripts/record.py", "--against", "HEAD", "--targets", "avx2,gpu", "stem-conv"]
        return subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)

    kernels = tmp_path / "src/tallow/targets/cpu/kernels"
    (kernels / "operands.py").rename(kernels / "moved.py")
    for old, new in [("kernels.operands", "kernels.moved"), ("FewInputs", "Renamed"), ("modes", "kinds")]:
        replace_everywhere(tmp_path / "src/tallow/targets/cpu", old, new)
    renamed = compared()
    assert (renamed.returncode, renamed.stdout.splitlines()[-1:]) == (0, ["No difference."]), renamed.stderr

    replace_everywhere(tmp_path / "src/tallow/targets/cpu/codegen", "nounwind", "nounwind nofree")
    changed = compared()
    assert changed.returncode == 1 and "stem-conv.avx2.txt" in changed.stdout
    assert "stem-conv.gpu.txt" not in changed.stdout
