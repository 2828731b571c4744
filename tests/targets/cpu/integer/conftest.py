import pytest

from tallow.targets.cpu.isa import available_isas
from tallow.targets.cpu.kernels import byte_tables, dots
from tallow.targets.cpu.lowering import splits

DOTS = {(isa.name, dots.best_dot(isa)) for isa in available_isas()}
DOTS |= {(name, "pmaddwd") for name, _ in DOTS if name.startswith("avx")}


@pytest.fixture(autouse=True)
def small_jobs(monkeypatch):
    """Lets small tensors be split between threads as large ones are."""
    monkeypatch.setattr(splits, "MIN_JOB", 40)


@pytest.fixture(params=sorted(DOTS), ids="-".join)
def isa(request, monkeypatch):
    """Each instruction set at its best, and x86's also as on a CPU without VNNI or VBMI."""
    name, dot = request.param
    monkeypatch.setattr(dots, "best_dot", lambda _: dot)
    if dot == "pmaddwd":
        monkeypatch.setattr(byte_tables, "best_lookup", lambda _: "pshufb")
    return name
