import os
import shutil
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that download or take long")


def pytest_configure(config):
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
