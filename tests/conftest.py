import contextlib
import os
import shutil
import signal
import sys
import tempfile

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that download or take long")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores Ctrl-C.
    """A run has one cache, apart from the user's, which xdist's workers inherit.

    It starts empty, unless TALLOW_TEST_CACHE_DIR names a folder to keep between runs.
    """
    if (
        config.getoption("--slow") and config.option.markexpr == "not slow"
    ):  # The default, from pyproject.toml.
        config.option.markexpr = ""
    if hasattr(config, "workerinput"):
        return
    folder = os.environ.get("TALLOW_TEST_CACHE_DIR")
    if not folder:
        folder = tempfile.mkdtemp(prefix="tallow-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["TALLOW_CACHE_DIR"] = folder


if sys.platform == "win32":

    @pytest.fixture(autouse=True)
    def skipped_without_symbolic_links(monkeypatch, tmp_path):  # After pytest has made its own link.
        """On Windows they need a privilege, and wine reports success without making one."""
        symlink = os.symlink

        def checked(target, link, *rest, **options):
            with contextlib.suppress(OSError):
                symlink(target, link, *rest, **options)
            if not os.path.lexists(link):
                pytest.skip("needs symbolic links")

        monkeypatch.setattr(os, "symlink", checked)


@pytest.fixture
def model_file(tmp_path):
    import onnx
    from user_files import classifier

    onnx.save(classifier(), path := tmp_path / "model.onnx")
    return path
