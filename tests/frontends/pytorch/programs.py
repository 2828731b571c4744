"""Functions whose meaning depends on aliasing, in-place ops or data. Each takes two [rows, 6] tensors."""

import torch
import torch.nn.functional as F


def writes_through_slices(x, y):
    z = x * 2
    z[:, 1:3] = y[:, :2]
    z[0] += 1
    z[:, ::2].mul_(3)
    return z


def older_views_see_a_write(x, y):
    z = x + y
    row, turned, (left, right) = z[1], z.t(), z.chunk(2, 1)
    right.sub_(left)
    turned[0].zero_()
    z.view(-1)[-1] = 7
    return row + 1, turned * 1, right.sum()


def a_reshape_that_copies_is_no_view(x, y):
    z = x + y
    z.t().reshape(-1).add_(1)
    z.t().contiguous().add_(2)
    z.double().add_(3)
    z.to(torch.float32, copy=True).add_(4)
    return z


def a_reshape_that_can_be_a_view_is_one(x, y):
    z = x + y
    z.reshape(-1).add_(1)
    z.contiguous().mul_(2)
    z.float().add_(3)
    F.dropout(z, training=False).relu_()
    z.unsqueeze_(0)
    return z


def in_place_keeps_its_dtype(x, y):
    counts = (x > 0).int()
    counts += (y > 0).long()
    flags = x > 0
    flags &= y > 0
    return counts, flags, x.clone().pow_(2).clamp_(max=1)


def writes_at_indices(x, y):
    z = x.clone()
    z[x > 0] = 0
    z[:, torch.tensor([4, 0])] = y[:, :2]
    z[y > 1] += 1
    z.index_add_(1, torch.tensor([1, 1]), y[:, 2:4])
    z[:2, :2].diagonal().fill_(5)
    return z


def writes_without_gradients(x, y):
    z = x + 1
    with torch.no_grad():
        z[0].add_(y[0])
    return z * 2


def branches(x, y):
    return torch.cond(x.sum() > 0, lambda a, b: (a + b).relu_(), lambda a, b: a * b, (x, y)) + 1


def loops(x, y):
    def body(count, z):
        return count + 1, z * 0.5 + y

    return torch.while_loop(lambda count, z: count < (x > 0).sum(), body, (torch.tensor(0), x.clone()))


def branches_of_two_sizes(x, y):
    return torch.cond(x.sum() > 0, lambda a: a[:1] * 2, lambda a: a + 1, (x,))


def loops_over_a_selection(x, y):
    def body(count, z):
        return count + 1, z + (y * count)[y > 0].sum()

    return torch.while_loop(lambda count, z: count < 3, body, (torch.tensor(0), x.clone()))


def selects_by_contents(x, y):
    return x.nonzero() * 2, y[x > 0].exp(), torch.where(y > 0)[1], x.masked_select(y > 0).sum()


def reads_numbers(x, y):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return torch.ones(count + 1) * y.max().item(), x / x.shape[0] ** 0.5


PROGRAMS = [
    writes_through_slices,
    older_views_see_a_write,
    a_reshape_that_copies_is_no_view,
    a_reshape_that_can_be_a_view_is_one,
    in_place_keeps_its_dtype,
    writes_at_indices,
    writes_without_gradients,
    branches,
    loops,
    branches_of_two_sizes,
    loops_over_a_selection,
    selects_by_contents,
    reads_numbers,
]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def pair(rows, shift=0.0):
    generator = torch.Generator().manual_seed(rows)
    return torch.randn(rows, 6, generator=generator) + shift, torch.randn(rows, 6, generator=generator)


def assert_same(actual, expected):
    leaves = torch.utils._pytree.tree_leaves
    actual = list(actual) if isinstance(actual, tuple) else actual
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        torch.testing.assert_close(torch.as_tensor(got), torch.as_tensor(wanted), rtol=1e-4, atol=1e-5)
