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


def test_every_size_that_the_module_allows_stays_open():
    module = Pair()
    model = tallow.from_torch(module, (torch.randint(9, (1, 6)), torch.rand(1, 6)))
    for shape in ((2, 11), (1, 1)):
        ids, mask = torch.randint(9, shape), torch.rand(shape)
        logits, hidden = outputs = model(ids, mask=mask)
        assert outputs.logits is outputs["logits"] is logits
        assert_same(hidden, module(ids, mask)["hidden"])
    for arguments, keywords in [((ids, mask, mask), {}), ((ids,), {"ids": ids}), ((ids,), {})]:
        with pytest.raises(tallow.InputError):
            model(*arguments, **keywords)


@pytest.mark.parametrize("by_name", [False, True])
def test_dynamic_shapes_are_taken_as_torch_export_takes_them(by_name):
    length = {1: torch.export.Dim("length", max=8)}
    shapes = {"mask": length, "ids": length, "gain": None} if by_name else (length, length, None)
    model = tallow.from_torch(
        Pair(), (torch.randint(9, (2, 6)), torch.rand(2, 6), 2.0), dynamic_shapes=shapes
    )
    assert model(torch.randint(9, (2, 8)), torch.rand(2, 8)).hidden.shape == (2, 8, 4)
    for shape in ((2, 9), (3, 6)):
        with pytest.raises(tallow.ShapeError):
            model(torch.randint(9, shape), torch.rand(shape))


def test_a_branch_on_a_size_is_never_taken_for_the_other():
    class Choosy(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[1] > 1 and x.shape[2] % 2 else x

    model = tallow.from_torch(Choosy(), torch.ones(2, 3, 5))
    assert (model(torch.ones(1, 2, 7)) == 2).all()
    for shape in ((2, 1, 5), (2, 3, 4)):
        with pytest.raises(tallow.ShapeError, match="exported only for"):
            model(torch.ones(shape))


def test_the_model_and_the_module_leave_each_other_alone():
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2)) + self.calls.add_(1)

    module, x = Counting(4, 2), torch.ones(3, 4)
    module.register_buffer("calls", torch.zeros(2))
    with pytest.warns(UserWarning, match="keeps no state"):
        model = tallow.from_torch(module, x)
    assert not module.calls.any()
    expected = module(x.clone())
    module.weight.data.zero_()
    assert_same(model(x), expected)
    assert (x == 1).all()


def test_ops_without_an_importer_are_decomposed_or_left_to_pytorch():
    class Rare(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x).abs() + nn.functional.smooth_l1_loss(x, x * 2)

    model, x = tallow.from_torch(Rare(), torch.ones(2, 6)), torch.randn(3, 8)
    assert_same(model(x), Rare()(x))
    report = str(model.explain({"x": x}))
    assert "fft_rfft" in report and "+smooth_l1_loss at" not in report


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript():
    module, x = nn.Sequential(nn.Linear(4, 2), nn.ReLU()), torch.randn(5, 4)
    assert_same(tallow.from_torch(torch.jit.script(module), x[:1])(x), module(x))


def test_a_branch_on_data_is_traced_to_its_module_and_line():
    class Gate(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    line = Gate.forward.__code__.co_firstlineno + 1
    with pytest.raises(tallow.ModelError, match=rf"(?s)Gate in 1 at .*from_torch.py:{line}:.*torch.cond"):
        tallow.from_torch(nn.Sequential(nn.ReLU(), Gate()), torch.ones(2, 2))


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_a_recurrent_layer_takes_any_length(kind):
    module, x = kind(4, 3, batch_first=True), torch.randn(3, 9, 4)
    assert_same(tallow.from_torch(module, torch.randn(1, 5, 4))(x)[0], module(x)[0])
