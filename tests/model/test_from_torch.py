import pickle

import numpy as np
import pytest

import tallow

torch = pytest.importorskip("torch")
nn = torch.nn


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), atol=1e-5)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, ids, mask, gain=1.0):
        hidden = self.table(ids) * mask[..., None] * gain
        return {"logits": self.linear(hidden.sum(1)), "hidden": hidden, "loss": None}


def test_a_network_runs_in_evaluation_mode_at_any_batch_size():
    layers = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2)]
    module = nn.Sequential(*layers)
    module[0].eval()
    model = tallow.from_torch(module, torch.randn(1, 3, 2, 2), threads=1)
    assert [layer.training for layer in module] == [False, True, True, True, True]
    assert not module[1].running_mean.any()
    for batch in (1, 5):
        x = torch.randn(batch, 3, 2, 2)
        assert_same(model.run({"input": x})["output"], module.eval()(x))
    assert_same(pickle.loads(pickle.dumps(model)).run({"input": x})["output"], module(x))


@pytest.mark.parametrize("by_keyword", [False, True])
def test_inputs_and_outputs_keep_their_names(by_keyword):
    module, ids, mask = Pair(), torch.randint(9, (3, 6)), torch.rand(3, 6)
    examples = (
        {"mask": mask[:1], "gain": 2.0, "ids": ids[:1]} if by_keyword else (ids[:2], mask[:2].numpy(), 2.0)
    )
    actual = tallow.from_torch(module, examples).run({"ids": ids, "mask": mask})
    assert list(actual) == ["logits", "hidden"]
    for name, array in actual.items():
        assert_same(array, module(ids, mask, 2.0)[name])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("function", [lambda x: x.reshape(len(x), -1), lambda x: x / int(x.shape[0])])
def test_a_batch_size_that_the_module_fixes_is_not_passed_off_as_dynamic(function):
    class Fixed(nn.Module):
        def forward(self, x):
            return function(x)

    x = torch.randn(1, 3, 2)
    with pytest.warns(UserWarning, match="only for the batch size of its examples, 1"):
        model = tallow.from_torch(Fixed(), x)
    assert_same(model.run({"x": x})["output"], function(x))
    with pytest.raises(tallow.ShapeError):
        model.run({"x": torch.randn(4, 3, 2)})


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_transformer_layer():
    module, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(5, 3, 8)
    assert_same(tallow.from_torch(module, x[:1]).run({"src": x})["output"], module(x))
    assert torch.backends.mha.get_fastpath_enabled()


def test_what_cannot_be_exported_is_explained():
    with pytest.raises(tallow.InputError, match=r"torch\.nn\.Module"):
        tallow.from_torch(np.tanh, torch.ones(1))
    with pytest.raises(tallow.InputError, match="no tensor"):
        tallow.from_torch(nn.ReLU(), (1.0,))
    with pytest.raises(tallow.ModelError, match=r"can't export Linear.*shapes"):
        tallow.from_torch(nn.Linear(4, 2), torch.ones(1, 5))
