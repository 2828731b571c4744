import os
import stat

import pytest

from tallow.batch.files import whole_file


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "out.npz"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with whole_file(pipe) as file:
        file.write(b"result")
    assert os.read(reader, 100) == b"result"
    assert stat.S_ISFIFO(pipe.stat().st_mode)
    os.close(reader)
