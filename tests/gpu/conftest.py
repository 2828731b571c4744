import os
import warnings

import pytest

import tallow

os.environ.setdefault("LP_NUM_THREADS", "1")  # lavapipe's threads gain nothing on tensors this small.


@pytest.fixture(scope="session", autouse=True)
def gpu():
    try:
        with warnings.catch_warnings(action="ignore"):
            return tallow.device("gpu")
    except tallow.DeviceError as error:
        if os.environ.get("TALLOW_REQUIRE_GPU"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def pretend(gpu, monkeypatch):
    """Plans as for another class of adapter, or with lower limits or other tiles."""
    from tallow.targets.wgpu.profiles import PROFILES, Limits

    gpu.memory()  # Opens it with its real limits.

    def change(kind=None, **fields):
        limits = {name: fields.pop(name) for name in Limits._fields if name in fields}
        profile = PROFILES[kind] if kind else gpu.profile
        monkeypatch.setattr(
            gpu, "profile", profile._replace(limits=gpu.profile.limits._replace(**limits), **fields)
        )

    return change


@pytest.fixture
def spare_gpu(gpu):
    """The same adapter opened again, for a test to damage."""
    from tallow.targets.wgpu.device import GpuDevice

    return GpuDevice("gpu:9", gpu.adapter)
