import errno
import os

import pytest

import tallow
from tallow.driver.replacing import replacing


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
