import os
import warnings

import pytest

import tallow
from targets.gpu.checks import Check

os.environ.setdefault("LP_NUM_THREADS", "1")  # lavapipe's threads gain nothing on tensors this small.


@pytest.fixture(scope="package", autouse=True)
def gpu():
    with pytest.MonkeyPatch.context() as patch:
        try:
            with warnings.catch_warnings(action="ignore"):
                device = tallow.device("gpu")
        except tallow.DeviceError as error:
            if os.environ.get("TALLOW_REQUIRE_GPU"):
                raise
            pytest.skip(str(error))
        device.tune_once()
        patch.setattr(Check, "device", device)
        yield device


@pytest.fixture
def pretend(gpu, monkeypatch):
    """Plans as for another class of adapter, or with lower limits or other tiles."""
    from tallow.targets.gpu.profiles import PROFILES, Limits

    gpu.memory()  # Opens it with its real limits.

    def change(kind=None, tile=None, **fields):
        if tile:  # With one core, nothing is gained by cutting a matmul into parts.
            fields = {"tiles": ((tile, 1.0),), "cores": 1, "latency": 0, **fields}
        limits = {name: fields.pop(name) for name in Limits._fields if name in fields}
        profile = PROFILES[kind] if kind else gpu.profile
        monkeypatch.setattr(
            gpu, "profile", profile._replace(limits=gpu.profile.limits._replace(**limits), **fields)
        )

    return change


@pytest.fixture
def spare_gpu(gpu):
    """The same GPU opened again, for a test to damage."""
    return type(gpu)(f"{gpu.name}:9", gpu.adapter)
