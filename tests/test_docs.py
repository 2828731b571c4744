"""Each page's ```python samples run in order, in a folder that holds only model.onnx and photo.png."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from user_files import classifier, photo

import tallow

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


def script(text, language="python"):
    """The samples with all else blanked out, so that a traceback's line numbers are the page's."""
    lines = [""] * text.count("\n")
    for fence in FENCE.finditer(text):
        if fence[2].strip() == language:
            first = text.count("\n", 0, fence.start(3))
            code = [line.removeprefix(fence[1]) for line in fence[3].splitlines()]
            lines[first : first + len(code)] = code
    return "\n".join(lines)


def pages(language=None):
    found = [page for page in PAGES if not language or script(page.read_text("utf-8"), language).strip()]
    return pytest.mark.parametrize("page", found, ids=[page.name for page in found])


def test_samples_keep_their_line_numbers():
    text = "Text\n```python\na = 1\n```\n```python no-run\nb\n```\n- Item\n  ```python\n  c = 2\n  ```\n"
    lines = script(text).split("\n")
    assert {number: line for number, line in enumerate(lines, 1) if line} == {3: "a = 1", 10: "c = 2"}


@pages("python")
def test_samples_run(page, tmp_path):
    folder, samples = tmp_path / "folder", tmp_path / f"{page.stem}_samples.py"
    folder.mkdir()
    onnx.save(classifier(), folder / "model.onnx")
    Image.fromarray(photo(48, 64, dtype=np.uint8)).save(folder / "photo.png")
    samples.write_text(script(page.read_text("utf-8")), "utf-8")
    variables = {"TALLOW_THREADS": "1", **os.environ}
    done = subprocess.run(
        [sys.executable, samples], cwd=folder, env=variables, capture_output=True, text=True
    )
    lacks_gpu = "DeviceError" in done.stderr and [device.name for device in tallow.devices()] == ["cpu"]
    if lacks_gpu and page.name == "gpu.md" and not os.environ.get("TALLOW_REQUIRE_GPU"):
        pytest.skip("needs a GPU")
    assert done.returncode == 0, f"line numbers are those of {page.name}\n{done.stderr}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pages()
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)[^)]*\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pages("python no-run")
def test_samples_that_are_not_run_are_python(page):
    compile(script(page.read_text("utf-8"), "python no-run"), page.name, "exec")
