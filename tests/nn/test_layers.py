"""Each layer beside PyTorch's, made from the same arguments and its state dict."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_device import REFERENCE

import tallow
from tallow import nn

torch = pytest.importorskip("torch")


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def twins(name, arguments, keywords, device):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*arguments, **keywords).eval()
    for key, value in theirs.state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.5 if key == "running_var" else -0.7, 0.7)
    if theirs.state_dict():
        keywords = {**keywords, "weights": nn.Weights(theirs.state_dict(), device=device)}
    ours = getattr(nn, name)(*arguments, **keywords)
    assert set(ours.state_dict()) == set(theirs.state_dict()) - {"num_batches_tracked"}
    return ours, theirs


def case(name, *arguments, on, **keywords):
    return pytest.param(name, arguments, keywords, on, id=f"{name}{arguments}{keywords or ''}")


IMAGE = (2, 4, 7, 10)
ON_KERNELS = [
    case("Conv1d", 4, 6, 3, 2, 1, on=(2, 4, 11)),
    case("Conv2d", 4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2, False, on=IMAGE),
    case("Conv2d", 17, 19, 3, padding=1, on=(1, 17, 17, 17)),
    case("ConvTranspose2d", 4, 6, 3, 2, 1, 1, on=IMAGE),
    case("Linear", 10, 5, on=IMAGE),
    case("BatchNorm2d", 4, on=IMAGE),
    case("LayerNorm", 10, on=IMAGE),
    case("GroupNorm", 2, 4, on=IMAGE),
    case("PReLU", 4, on=IMAGE),
    case("MaxPool2d", 3, 2, 1, on=IMAGE),
    case("AdaptiveAvgPool2d", (3, 4), on=IMAGE),
    case("Upsample", None, 2, "bilinear", on=IMAGE),
    case("PixelShuffle", 2, on=IMAGE),
]
ON_REFERENCES = [
    case("Conv2d", 4, 4, 4, padding="same", groups=4, on=IMAGE[1:]),
    *(case("Conv2d", 4, 2, (3, 5), 1, (1, 2), padding_mode=mode, on=IMAGE)
      for mode in ("reflect", "circular")),
    case("Conv2d", 4, 2, 2, padding="same", padding_mode="replicate", on=IMAGE),
    case("ConvTranspose2d", 4, 6, (4, 2), (3, 1), (2, 0), (2, 0), 2, False, (2, 3), on=IMAGE),
    case("ConvTranspose2d", 4, 2, 1, 2, 0, 1, on=IMAGE[1:]),
    case("Linear", 10, 1, bias=False, on=(10,)),
    case("BatchNorm1d", 4, 0.1, affine=False, on=(3, 4)),
    case("LayerNorm", (7, 10), 0.1, bias=False, on=IMAGE),
    case("BatchNorm2d", 4, 0.1, 0.5, True, True, on=IMAGE),
    *(case(name, (7, 10), 3, on=shape) for name in ("MaxPool2d", "AvgPool2d")
      for shape in (IMAGE, IMAGE[1:])),
    *(case("Softmax", on=IMAGE[:rank]) for rank in (1, 2, 3, 4)),
    case("RMSNorm", 10, on=IMAGE),
    case("PReLU", on=(5,)),
    *(case("MaxPool2d", size, stride, padding, dilation, ceil_mode=True, on=IMAGE)
      for size, stride, padding, dilation in [(2, None, 0, 1), (3, 3, 1, 1), (2, 3, 1, 2), (1, 3, 0, 1)]),
    *(case("AvgPool2d", 3, 2, 1, ceil, counted, on=IMAGE)
      for ceil in (False, True) for counted in (False, True)),
    *(case("AdaptiveAvgPool2d", size, on=IMAGE) for size in (1, (None, 1), (9, 13))),
    *(case("Upsample", *target, mode, on=IMAGE)
      for target in [((5, 23), None), ((1, 30), None), (None, 3), (None, (0.6, 1.7))]
      for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")),
    *(case("Upsample", None, 1.5, mode, True, on=IMAGE) for mode in ("bilinear", "bicubic")),
    case("Upsample", 9, None, "linear", on=(1, 2, 5)),
    case("PixelUnshuffle", 2, on=(1, 3, 4, 6)),
    case("GELU", "tanh", on=IMAGE),
    case("LeakyReLU", 0.2, on=IMAGE),
    case("ELU", 0.7, on=IMAGE),
    *(case(name, 1, on=IMAGE) for name in ("Softmax", "LogSoftmax")),
    *(case(name, on=IMAGE) for name in
      ["ReLU", "ReLU6", "GELU", "SiLU", "Mish", "Sigmoid", "Tanh", "Hardswish", "Hardsigmoid", "Softplus",
       "Flatten", "Dropout", "Identity"]),
]  # fmt: skip


def check_layer(name, arguments, keywords, shape, device):
    ours, theirs = twins(name, arguments, keywords, device)
    x = random(*shape) * 3
    expected = theirs(torch.from_numpy(x)).detach().numpy()
    got = ours(tallow.tensor(x, device=device)).numpy()
    assert_allclose(got, expected, atol=2e-5 * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize("name, arguments, keywords, shape", ON_KERNELS)
def test_layers_on_kernels(name, arguments, keywords, shape):
    check_layer(name, arguments, keywords, shape, "cpu")


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Implicit dimension")
@pytest.mark.parametrize("name, arguments, keywords, shape", ON_REFERENCES)
def test_layers_on_references(name, arguments, keywords, shape):
    check_layer(name, arguments, keywords, shape, REFERENCE)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_shrinking(mode):
    x, options = random(1, 2, 17, 23), {"size": (5, 30), "mode": mode, "antialias": True}
    expected = torch.nn.functional.interpolate(torch.from_numpy(x), **options)
    assert_allclose(tallow.interpolate(tallow.tensor(x, device=REFERENCE), **options), expected, atol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda F, x: F.relu(x, inplace=True),
        lambda F, x: F.leaky_relu(x, 0.2, True),
        lambda F, x: F.silu(x, inplace=True),
        lambda F, x: F.batch_norm(x, x[0, :, 0, 0], x[1, :, 0, 0] ** 2, None, None, False, 0.1, 0.5),
        lambda F, x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], None, 0.0, True, enable_gqa=True),
    ],
)
def test_functions_take_pytorchs_arguments(call):
    expected = call(torch.nn.functional, torch.from_numpy(random(*IMAGE)))
    assert_allclose(call(nn.functional, tallow.tensor(random(*IMAGE), device=REFERENCE)), expected, atol=1e-5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: nn.BatchNorm2d(4, track_running_stats=False), "only infers"),
        (lambda x: nn.functional.batch_norm(x, None, None, training=True), "only infers"),
        (lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "only infers"),
        (lambda x: nn.BatchNorm2d(4)(x[0]), "has 3 axes"),
        (lambda x: tallow.interpolate(x, 2, None, "bilinear", True, True), "not supported"),
    ],
)
def test_what_would_differ_from_pytorch_is_refused(call, message):
    with pytest.raises(tallow.InputError, match=message):
        call(tallow.ones(1, 4, 4, 4))


def test_layers_take_a_device():
    weights = nn.Weights.fresh()
    here, there = (nn.MultiheadAttention(2, 1, device=each, weights=weights) for each in (None, REFERENCE))
    for ours, moved in zip(here.parameters(), there.parameters(), strict=True):
        assert ours.device.name == "cpu" and moved.device is REFERENCE and ours.tolist() == moved.tolist()
    assert nn.Conv2d(1, 1, 1, device=REFERENCE).device is REFERENCE


def test_embedding():
    ours, theirs = twins("Embedding", (11, 5), {}, "cpu")
    ids = np.array([[0, 10, 3], [3, 3, 1]])
    assert_array_equal(ours(ids), theirs(torch.from_numpy(ids)).detach())
    with pytest.raises(tallow.InputError, match="index 11 is out of range"):
        ours(ids + 1).numpy()


HIDDEN = np.arange(5) >= np.array([[5], [3]])
FUTURE = np.triu(np.ones((5, 5), bool), 1)


@pytest.mark.parametrize(
    "options, shapes, keywords, device",
    [
        ({"batch_first": True}, [(2, 5, 12)], {"key_padding_mask": HIDDEN, "attn_mask": FUTURE}, "cpu"),
        ({}, [(5, 2, 12)], {"attn_mask": FUTURE, "is_causal": True}, REFERENCE),
        ({"bias": False}, [(4, 2, 12), (5, 2, 12), (5, 2, 12)], {"attn_mask": random(6, 4, 5)}, REFERENCE),
        ({"kdim": 7, "vdim": 2}, [(4, 12), (5, 7), (5, 2)], {"key_padding_mask": HIDDEN[1]}, REFERENCE),
        ({}, [(1, 1, 12)], {"average_attn_weights": False}, REFERENCE),
    ],
)
def test_multihead_attention(options, shapes, keywords, device):
    ours, theirs = twins("MultiheadAttention", (12, 3), options, device)

    def call(layer, convert):
        inputs = [convert(random(*shape)) for shape in shapes] * (3 // len(shapes))
        return layer(
            *inputs,
            **{key: each if isinstance(each, bool) else convert(each) for key, each in keywords.items()},
        )

    results = call(ours, lambda array: tallow.tensor(array, device=device))
    for got, expected in zip(results, call(theirs, torch.from_numpy), strict=True):
        assert_allclose(got.numpy(), expected.detach().numpy(), atol=2e-5, strict=True)


def test_scaled_dot_product_attention_with_shared_heads():
    arrays = random(2, 4, 3, 8), random(2, 2, 5, 8), random(2, 2, 5, 6)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.from_numpy, arrays), is_causal=True, enable_gqa=True
    )
    tensors = [tallow.tensor(array, device=REFERENCE) for array in arrays]
    assert_allclose(nn.functional.scaled_dot_product_attention(*tensors, is_causal=True), expected, atol=1e-5)


class Tied(nn.Module):
    def __init__(self):
        self.layers = []
        self.layers += [nn.Linear(3, 3), nn.Linear(3, 3, bias=False)]
        self.layers[1].weight = self.layers[0].weight
        self.named = nn.Sequential({"norm": nn.LayerNorm(3, bias=False), "function": tallow.tanh})
        self._offset = tallow.ones(3)

    def forward(self, x):
        return self.named(self.layers[1](self.layers[0](x))) + self._offset


def test_modules_list_move_and_copy_their_parts():
    module, x = Tied().eval(), random(2, 3)
    keys = ["layers.0.weight", "layers.0.bias", "layers.1.weight", "named.norm.weight"]
    assert list(module.state_dict()) == keys and len(module.parameters()) == 3
    assert "layers.1: Linear(weight=[3, 3])" in repr(module)
    expected = module(x).numpy()
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_array_equal(twin(x), expected)
        assert twin.to(REFERENCE)(x).device is REFERENCE and len(twin.parameters()) == 3
        assert_allclose(twin(x), expected, atol=1e-5)
    assert module.device is tallow.device("cpu")


def test_an_error_names_the_layer():
    with pytest.raises(tallow.ShapeError, match=r"linear in Tied\S*\.layers\.0 at .*has 4 features"):
        Tied()(random(2, 4))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "divide into 2 groups"),
        (lambda: nn.Conv2d(3, 4, 0), "kernel_size is 0"),
        (lambda: nn.Conv2d(3, 4, 3, 2, "same"), "stride of 1"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0)(random(1, 3, 5, 5)), "must be positive"),
        (lambda: nn.Conv2d(3, 4, 3)(random(1, 8, 8, 3)), "has 8 channels"),
        (lambda: nn.Conv2d(3, 4, 3)(np.zeros((1, 3, 8, 8), np.uint8)), "the input is uint8"),
        (lambda: nn.Linear(3, 4, weights={}), "weights is a dict"),
        (lambda: nn.LayerNorm(3)(random(3, 1)), "does not end in"),
        (lambda: nn.BatchNorm2d(3)(random(1, 1, 2, 2)), "has 1 channels"),
        (lambda: nn.Embedding(3, 4)(random(2)), "indices are float32"),
        (lambda: nn.MultiheadAttention(10, 3), "divide into 3 heads"),
        (lambda: nn.PixelShuffle(2)(random(1, 3, 2, 2)), "multiple of 4"),
        (lambda: nn.Sequential([nn.ReLU()]), "got a list"),
        (lambda: nn.Module()(1), "no forward"),
    ],
)
def test_errors(make, message):
    with pytest.raises(tallow.TallowError, match=message):
        make()
