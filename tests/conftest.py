import os
import shutil
import tempfile

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that download or take long")


def pytest_configure(config):
    """A run has one cache, apart from the user's, which xdist's workers inherit.

    It starts empty, unless TALLOW_TEST_CACHE_DIR names a folder to keep between runs.
    """
    if hasattr(config, "workerinput"):
        return
    folder = os.environ.get("TALLOW_TEST_CACHE_DIR")
    if not folder:
        folder = tempfile.mkdtemp(prefix="tallow-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["TALLOW_CACHE_DIR"] = folder


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = {item for item in items if item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]
