import errno
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from user_files import cli, photo

from tallow.batch.folder import job_folder


def files(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file() and path.parent.name != ".tallow")
    return {path.relative_to(folder).as_posix(): path.stat().st_mtime_ns for path in found}


def picture(path, width=8):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photo(6, width)).save(path)


def width(path):
    with Image.open(path) as image:
        return image.width


def test_a_folder_as_people_have_it():
    names = ["A.JPG", "two words.png", "sub/été 写真.webp", "sub/deeper/b.TIFF"]
    for name in names:
        picture(f"in/{name}")
    # U+009B starts a terminal's command as ESC [ does, and Windows allows it in a name.
    for name in ("notes.txt", "._A.JPG", "broken\x9b2J.jpg"):
        Path("in", name).write_text("text")
    printed = cli("upscale", "in", "-o", "in/out", status=3)
    assert set(files("in/out")) == set(names)
    assert "notes.txt" in printed and "4 done" in printed and "1 skipped" in printed and "\x9b" not in printed
    assert "4 done before, 1 skipped" in cli("upscale", "in", "-o", "in/out", status=3)


def test_links_that_loop_or_dangle():
    picture("in/sub/a.png")
    os.symlink("..", "in/sub/loop")
    os.symlink("nowhere", "in/dangling.png")
    assert "dangling.png" in cli("upscale", "in", "-o", "out", status=3)
    assert set(files("out")) == {"sub/a.png"}


def test_two_inputs_never_share_an_output():
    inputs = ["x/a.jpg", "x/a.png", "z/a.png", "y/A.png"]
    for number, name in enumerate(inputs):
        picture(name, 10 + number)
    cli("upscale", *inputs, "x/../x/a.png", "-o", "out", "--format", "png")
    widths = {name: width(f"out/{name}") for name in files("out")}
    assert widths == {"a.png": 22, "a.jpg.png": 20, "A-2.png": 26, "a-3.png": 24}
    picture("w/a.png", 14)
    cli("upscale", "w", "-o", "out", "--format", "png")
    assert {name: width(f"out/{name}") for name in files("out")} == widths | {"a-4.png": 28}


@pytest.mark.parametrize(
    "given, out", [("in/a.png",) * 2, ("in/a.png", "in"), ("in", "in"), ("in", "linked"), ("in", "hard")]
)
def test_an_input_is_never_overwritten(given, out):
    picture("in/a.png")
    if out == "linked":
        os.symlink("in", "linked")
    os.mkdir("hard")
    os.link("in/a.png", "hard/a.png")
    assert "input" in cli("upscale", given, "-o", out, "--overwrite", status=1)
    assert width("in/a.png") == 8


def test_only_what_is_left_is_done(photos):
    photos(4)
    cli("upscale", "in", "-o", "out")
    before = files("out")
    os.remove("out/001.png")
    picture("in/002.png", 5)
    picture("in/new.png")
    assert "2 done before" in cli("upscale", "in", "-o", "out", "--memory", "300M")
    assert {name for name, time in files("out").items() if before.get(name) != time} == {
        "001.png",
        "002.png",
        "new.png",
    }
    assert width("out/002.png") == 10


def test_other_settings_and_other_files_are_noticed(photos):
    photos(2)
    cli("upscale", "in", "-o", "out")
    before = files("out")
    assert "quality was 95 and is now 80" in cli("upscale", "in", "-o", "out", "--quality", 80, status=1)
    assert files("out") == before
    assert "before" not in cli("upscale", "in", "-o", "out", "--quality", 80, "--overwrite")
    assert "2 done before" in cli("upscale", "in", "-o", "out", "--quality", 80, "--overwrite")
    Path("out/.tallow/job.json").write_text("{")
    assert "damaged" in cli("upscale", "in", "-o", "out", status=1)
    shutil.rmtree("out/.tallow")
    assert "did not make it" in cli("upscale", "in", "-o", "out", status=1)


def test_overwrite_deletes_no_picture_and_says_what_stays(photos):
    photos(2)
    cli("upscale", "in", "-o", "out")
    os.remove("in/001.png")
    assert "keeping 1 earlier picture" in cli("upscale", "in", "-o", "out", "--tile", 0, "--overwrite")
    assert set(files("out")) == {"000.png", "001.png"}


def test_a_full_disk_stops_the_job_and_it_resumes(photos, monkeypatch):
    photos(6)
    room = iter(range(3))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "make room" in cli("upscale", "in", "-o", "out", status=1)
    assert len(files("out")) == 2 and not list(Path("out").rglob("*.partial"))
    assert "2 done before" in cli("upscale", "in", "-o", "out")
    assert len(files("out")) == 6


def test_two_jobs_do_not_share_a_folder(photos):
    photos(1)
    with job_folder(Path("out").absolute(), {}, overwrite=False):
        assert "another job" in cli("upscale", "in", "-o", "out", status=1)


def test_pictures_over_their_share_of_the_memory_go_one_by_one(photos):
    photos(3)
    assert cli("upscale", "in", "-o", "out", "--memory", "2K").count("half of --memory") == 3
    assert len(files("out")) == 3


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("missing.png -o b.png", "does not exist"),
        ("missing -o out", "does not exist"),
        ("empty -o out", "nothing to read"),
        ("a.png -o b.gif", "can't write .gif"),
        ("a.png a.png -o b.png", "names one picture"),
        ("a.png -o b.png --format jpg", "--format is jpg"),
        ("a.png -o a.png/b.png", "can't write"),
        ("a.png -o out --model missing.onnx", "does not exist"),
        ("a.png -o out --model a.png", "it is a picture"),
        ("a.png -o b.png --tile 4 --overlap 4", "too small for an overlap"),
    ],
)
def test_bad_arguments_leave_nothing(arguments, cause):
    picture("a.png")
    os.mkdir("empty")
    printed = cli("upscale", *arguments.split(), status=1)
    assert cause in printed and printed.count("error:") == printed.count("To fix:") == 1
    assert sorted(os.listdir()) == ["a.png", "empty"]
