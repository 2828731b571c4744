import errno
import os
import sys

import pytest

import tallow
from tallow.batch.files import whole_file
from tallow.support import system
from tallow.support.atomic_files import replacing


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "report"
    path.write_text("old")
    with pytest.raises(tallow.InputError, match="No space"), replacing(path) as partial:
        partial.write_text("ne")
        raise OSError(errno.ENOSPC, "No space")
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["report"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs links and pipes")
def test_links_permissions_and_pipes_survive(tmp_path):
    path, link, pipe = (tmp_path / name for name in ("report", "link", "pipe"))
    path.touch(0o600)
    link.symlink_to(path)
    with replacing(link) as partial:
        partial.write_text("new")
    assert link.is_symlink() and path.read_text() == "new" and path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with replacing(pipe) as partial:
        assert partial == pipe
    assert pipe.is_fifo()


def test_saving_over_open_weights_works_or_names_the_cause(tmp_path):
    path = tmp_path / "layer.safetensors"
    tallow.nn.Linear(2, 3).save(path)
    weights, before = tallow.nn.Weights.open(path), path.read_bytes()
    other = tallow.nn.Linear(4, 5)
    if sys.platform == "win32":
        with pytest.raises(tallow.InputError, match="it is open"):
            other.save(path)
        assert path.read_bytes() == before and os.listdir(tmp_path) == [path.name]
        del weights
    other.save(path)
    assert path.read_bytes() != before


@pytest.mark.parametrize("write", [replacing, whole_file])
@pytest.mark.parametrize("is_windows, cause", [(True, "it is open"), (False, "Access is denied")])
def test_a_refused_rename_is_explained(tmp_path, monkeypatch, write, is_windows, cause):
    def refuse(source, target):
        raise PermissionError(errno.EACCES, "Access is denied")

    (path := tmp_path / "report").write_text("old")
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(system, "IS_WINDOWS", is_windows)
    with pytest.raises(tallow.InputError, match=cause), write(path):
        pass
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["report"]
