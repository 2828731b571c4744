import pytest

pytest.importorskip("torch")

from real_models.architectures import ARCHITECTURES, TOLERANCE, compare

pytestmark = pytest.mark.slow
LEAVE_OPS_TO_PYTORCH = {"MixtralForCausalLM"}  # Its experts are a custom op.


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_matches_eager_at_two_sets_of_sizes(name):
    pytest.importorskip("transformers"), pytest.importorskip("diffusers")
    # Mamba's scan is unrolled, so an export fixes its length.
    error, left = compare(name, "compile" if name == "MambaForCausalLM" else "from_torch")
    assert error <= TOLERANCE
    assert not left or name in LEAVE_OPS_TO_PYTORCH
