import pytest

from tallow.targets.cpu.lowering import splits


@pytest.fixture(autouse=True)
def small_jobs(monkeypatch):
    """Lets small tensors be split between threads as large ones are."""
    monkeypatch.setattr(splits, "MIN_JOB", 40)
