"""Seeded calls of the overloads that OpInfo's samples don't reach."""

import itertools

import torch
from torch import nn

from frontends.pytorch.op_checks import calls_of, claimed
from tallow.frontends.pytorch.eager import overload_named


def tensor(*shape, dtype=torch.float32):
    return (torch.rand(shape) * 4 + 1).to(dtype) if dtype == torch.int64 else torch.randn(shape).to(dtype)


def of_tensors_and_numbers():
    """Every overload that needs nothing else, on floats and on integers."""
    for name, dtype in itertools.product(claimed(), (torch.float32, torch.int64)):
        op = overload_named(name)
        kinds = [str(each.type) for each in op._schema.arguments if not each.has_default_value()]
        if "Scalar" in name and set(kinds) <= {"Tensor", "number"}:
            args = [tensor(2, 3, dtype=dtype) if kind == "Tensor" else 2 for kind in kinds]
            if "masked" in name:
                args[1] = args[1] > 2
            yield op, tuple([args[0] > 2, *args[1:]] if "where" in name else args), {}


def listed():
    x, cube, image, volume, square = (
        tensor(3, 4),
        tensor(2, 3, 4),
        tensor(2, 4, 3, 5),
        tensor(1, 2, 3, 4, 3),
        tensor(3, 3),
    )
    rows, whole, ones = torch.tensor([2, 0]), tensor(3, 4, dtype=torch.int64), torch.ones(4)
    cases = {
        "alias detach lift_fresh lift_fresh_copy alias_copy detach_copy resolve_conj resolve_neg positive": [
            x
        ],
        "t_copy numpy_T matrix_H mT mH adjoint squeeze squeeze_copy sym_numel numel zero nonzero_numpy": [x],
        "var std var_mean std_mean count_nonzero norm.Scalar max min contiguous clone _to_copy ravel": [x],
        "special_expit special_erf special_logit fix absolute negative": [x],
        "sym_size.int size.int unsqueeze_copy squeeze_copy.dim unbind_copy.int glu special_softmax": [x, 1],
        "special_log_softmax _safe_softmax chunk unsafe_chunk unsafe_split.Tensor split_copy.Tensor": [x, 1],
        "squeeze.dims squeeze_copy.dims special_logsumexp any.dims all.dims count_nonzero.dim_IntList": [
            x[:1],
            [0],
        ],
        "var.dim std.dim var_mean.dim std_mean.dim flip": [x, [1]],
        "view_copy _unsafe_view view reshape": [x, [2, -1]],
        "split.sizes split_with_sizes_copy unsafe_split_with_sizes": [x, [1, 2]],
        "permute_copy": [x, [1, 0]],
        "expand_copy": [x, [2, 3, -1]],
        "transpose_copy.int swapaxes swapdims movedim.int moveaxis.int select_copy.int": [cube, 0, 1],
        "movedim.intlist moveaxis.intlist": [cube, [0, 1], [2, 0]],
        "slice_copy.Tensor narrow_copy unfold_copy": [x, 1, 1, 2],
        "type_as to.other copy max.other min.other expand_as view_as reshape_as": [x, whole],
        "__and__.Tensor __or__.Tensor __xor__.Tensor __lshift__.Tensor __rshift__.Tensor": [
            whole,
            whole.flip(0),
        ],
        "clamp_min clamp_max": [x, 0.3],
        "clamp clip": [x, -0.3, 0.4],
        "fill.Tensor": [x, tensor()],
        "to.dtype": [x * 3, torch.int32],
        "to.device": [x, torch.device("cpu"), torch.float64],
        "to.dtype_layout": [x],
        "item _local_scalar_dense is_nonzero": [tensor(1)],
        "_assert_async": [ones[0]],
        "_assert_async.msg": [ones[0], "message"],
        "_assert_scalar": [True, "message"],
        "where": [x > 0],
        "arange eye": [5],
        "arange.start eye.m": [2, 5],
        "meshgrid hstack vstack row_stack concat concatenate broadcast_tensors": [[ones, tensor(4)]],
        "_softmax _log_softmax": [x, 0, False],
        "_unsafe_index.Tensor": [x, [None, rows]],
        "_unsafe_index_put": [x, [rows], ones],
        "index_fill.int_Tensor": [x, 0, rows, tensor()],
        "norm.ScalarOpt_dim": [x, 3, [1]],
        "linalg_matmul": [square, x],
        "_weight_norm": [cube, tensor(2, 1, 1)],
        "_cdist_forward": [tensor(30, 4), tensor(27, 4), 2.0, None],
        "dropout feature_dropout alpha_dropout feature_alpha_dropout": [image, 0.5, False],
        "native_group_norm": [image, ones * 2, tensor(4), 2, 4, 15, 2, 1e-5],
        "_native_batch_norm_legit_no_training": [image, None, tensor(4), tensor(4), ones * 2, 0.1, 1e-5],
        "_native_batch_norm_legit.no_stats": [image, tensor(4), None, True, 0.1, 1e-5],
        "_adaptive_avg_pool2d upsample_nearest2d _upsample_nearest_exact2d": [image, [5, 3]],
        "_adaptive_avg_pool3d upsample_nearest3d _upsample_nearest_exact3d": [volume, [2, 5, 4]],
        "upsample_nearest1d _upsample_nearest_exact1d": [cube, [7]],
        "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa": [
            image,
            [5, 3],
            False,
        ],
        "_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec": [image, None, False, [1.5, 0.5]],
        "col2im": [tensor(2, 8, 20), [4, 5], [2, 2], [1, 1], [1, 0], [1, 1]],
        "grid_sampler_3d": [volume, tensor(1, 2, 2, 2, 3), 0, 1, False],
        "conv1d.padding": [cube, tensor(2, 3, 2), None, [1], "same"],
        "conv2d.padding": [image, tensor(2, 4, 2, 3), None, [1], "same"],
        "conv3d.padding": [volume, tensor(2, 2, 2, 1, 3), None, [1], "valid"],
        "_scaled_dot_product_flash_attention_for_cpu": [image, image, image, 0.0, True],
        "max_pool2d": [image, [2, 3], [1, 2], [1, 0], [1, 1], True],
        "max_pool3d": [volume, [2]],
        "affine_grid_generator": [tensor(2, 2, 3), [2, 1, 3, 4], False],
        "index.Tensor": [image, [None, rows[:, None], None, torch.tensor([-1, 0, 3])]],
        "channel_shuffle": [image, 2],
    }
    for names, args in cases.items():
        for name in names.split():
            yield overload_named(f"aten.{name}"), tuple(args), {}
    aten = torch.ops.aten
    yield aten.norm.ScalarOpt_dim_dtype, (x, 1, [0], True), {"dtype": torch.float64}
    yield aten.div.Scalar_mode, (whole, -2), {"rounding_mode": "floor"}
    yield aten.argsort.stable, (whole,), {"stable": True, "descending": True}
    yield aten.sort.stable, (whole,), {"stable": True, "dim": 0}
    yield aten.isin.Tensor_Scalar, (whole, 2), {"invert": True}


def of_layers():
    x, hidden = tensor(2, 5, 4), torch.arange(5) > torch.tensor([[4], [2]])
    options = [{"num_layers": 2, "bidirectional": True, "batch_first": True}, {"bias": False}]
    kinds = [nn.LSTM, nn.GRU, nn.RNN, lambda *sizes, **more: nn.RNN(*sizes, nonlinearity="relu", **more)]
    for kind, chosen in itertools.product(kinds, options):
        yield from calls_of(lambda: kind(4, 3, **chosen).eval()(x))  # noqa: B023
    for mask, mask_type in ((None, None), (hidden, 1)):
        projections = [tensor(12, 4), tensor(12), tensor(4, 4), tensor(4)]
        yield (
            torch.ops.aten._native_multi_head_attention.default,
            (x, x, x, 4, 2, *projections, mask, True, True, mask_type),
            {},
        )
        rest = [*(tensor(4) for _ in range(4)), tensor(6, 4), tensor(6), tensor(4, 6), tensor(4)]
        flags = [mask is None, mask is not None, 1e-5]
        yield (
            torch.ops.aten._transformer_encoder_layer_fwd.default,
            (x, 4, 2, *projections, *flags, *rest, mask, mask_type),
            {},
        )


def seeded_calls():
    torch.manual_seed(0)
    return [*of_tensors_and_numbers(), *listed(), *of_layers()]
