"""Checks importers against eager, one ATen call at a time, on the samples of PyTorch's OpInfo database.

PYTHONPATH=tests python -m frontends.pytorch.op_checks [NAME...]   # Also --device, --samples, --dtypes.
"""

import argparse
import collections
import contextlib
import itertools
import re
import sys
import warnings

import numpy as np
import torch
from reference_device import REFERENCE
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import tallow
from tallow.errors import Origin
from tallow.frontends.pytorch import fx
from tallow.frontends.pytorch.aten import AtenModel, Node, Ref, TorchName
from tallow.frontends.pytorch.eager import flattened
from tallow.frontends.pytorch.mutation import Functional
from tallow.frontends.pytorch.program import AtenProgram
from tallow.frontends.pytorch.registry import all_importers, as_view, find_importer, out_of_place
from tallow.frontends.pytorch.tensors import as_array, numpy_dtype
from tallow.ir.program import TensorInfo
from tallow.runtime.function import Function
from tallow.runtime.planned import plan_options

# Their contents, or the order of their ties, are not defined.
UNDEFINED = ("empty",)
ANY_TIE = ("topk", "sort", "argsort")
MADE_OF_OTHERS = (
    r"aten\.(conv\w*\dd|\w+_norm|(log_)?softmax|pad|\w*upsample|\w+pool|scaled_dot|grid_|item|cdist|to\.)"
)
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float64": 1e-6}


def claimed():
    return [op for op in all_importers() if op.startswith("aten.")]


def name_of(op):
    return str(op).removesuffix(".default")


class Calls(TorchDispatchMode):
    """Notes ATen calls. In inference mode it sees composite ops, and then what they are made of."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if find_importer(name_of(op)) or out_of_place(name_of(op)):
            self.seen.append((op, *pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))))
        if re.search(MADE_OF_OTHERS, name_of(op)) and torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), COMPOSITE
        ):
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        return op(*args, **kwargs)


def calls_of(function):
    with torch.inference_mode(), Calls() as calls:
        try:
            function()
        except Exception:
            return []
    return calls.seen


def on_tallow(op, args, kwargs, results, device, *, symbolic):
    metas, feeds, inputs = {}, {}, {}

    def argument(given):
        if isinstance(given, list | tuple):
            return [argument(part) for part in given]
        if isinstance(given, torch.Tensor):
            name = f"x{len(feeds)}"
            metas[name], feeds[f"fed_{name}"] = fx.meta_of(given), as_array(given)
            shape = tuple(None if symbolic and size > 1 else size for size in given.shape)
            inputs[name] = TensorInfo(f"fed_{name}", metas[name].dtype, shape)
            return Ref(name)
        if isinstance(given, torch.layout | torch.memory_format | torch.device):
            return TorchName(str(given))
        return numpy_dtype(given) if isinstance(given, torch.dtype) else given

    name = as_view(name_of(op)) or name_of(op)
    node = Node(
        name, argument(args), {k: argument(x) for k, x in kwargs.items()}, (), Origin("", name.split(".")[1])
    )
    outputs = [f"y{index}" if y is not None else "" for index, y in enumerate(results)]
    if find_importer(name):
        metas.update({output: fx.meta_of(y) for output, y in zip(outputs, results, strict=True) if output})
        node = node._replace(outputs=tuple(outputs))
    else:
        node, outputs = node._replace(writes=("x0",)), ["x0"]
    functional = Functional([node], metas)
    values = [functional.read(Ref(output)).name for output in outputs if output]
    infos = [(value, TensorInfo(f"output_{value}", metas[value].dtype, None)) for value in values]
    program = AtenProgram(AtenModel(functional.nodes, metas, inputs, infos, {}))
    function = Function(program, device, plan_options(1), [info.name for _, info in infos])
    return list(function.run(feeds).values())


def shares_memory(a, b):
    return a.untyped_storage()._cdata == b.untyped_storage()._cdata


def check(op, args, kwargs, device, *, symbolic):
    """ "agrees", "declined" for what is left to PyTorch, or "skipped". It raises if a result is wrong."""
    name, short = name_of(op), name_of(op).split(".")[1]
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    try:
        own_args, own_kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        with torch.inference_mode():
            result = op(*own_args, **own_kwargs)
        results = [] if result is None else flattened(result)
        if any(fx.meta_of(x).dtype.kind == "c" for x in tensors + results if x is not None):
            return "skipped"
    except Exception:
        return "skipped"
    if tensors and results and isinstance(results[0], torch.Tensor) and isinstance(own_args[0], torch.Tensor):
        found = find_importer(name)
        assert not found or found.is_view or not shares_memory(results[0], own_args[0]), "it is a view"
    if "flash_attention" in short:
        results = results[:1]
    try:
        actual = on_tallow(op, args, kwargs, results, device, symbolic=symbolic)
    except tallow.ModelError as error:
        if "not supported" in str(error):
            return "declined"
        raise
    expected = [
        as_array(y) if isinstance(y, torch.Tensor) else np.asarray(y) for y in results if y is not None
    ]
    dtypes = [str(x.dtype).removeprefix("torch.") for x in tensors] + [y.dtype.name for y in expected]
    tolerance = max([TOLERANCES.get(dtype, 0) for dtype in dtypes], default=0)
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
            f"{got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}"
        )
        if any(word in short for word in UNDEFINED):
            continue
        if short in ANY_TIE and "stable" not in name and (position or short == "argsort") and wanted.ndim:
            axis = (list(args[2 if short == "topk" else 1 :]) or [-1])[0]
            got, wanted = (np.take_along_axis(as_array(args[0]), order, axis) for order in (got, wanted))
        if short == "topk" and list(args[4:]) == [False]:
            got, wanted = (np.sort(y, args[2]) if y.ndim else y for y in (got, wanted))
        if wanted.dtype.name in TOLERANCES:
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            typical = np.median(np.abs(wanted[np.isfinite(wanted)])) if np.isfinite(wanted).any() else 0
            np.testing.assert_allclose(got, wanted, tolerance, tolerance * max(typical, 0.1))
        else:
            np.testing.assert_array_equal(got, wanted)
    return "agrees"


def sample_calls(info, dtype, most):
    torch.manual_seed(0)
    samples = list(info.sample_inputs_func(info, "cpu", dtype, False))
    variants = [info.op, info.inplace_variant, *(alias.op for alias in info.aliases)]
    for index, sample in enumerate(samples[:: -(-len(samples) // most) or 1]):
        for variant in filter(None, variants if index < 4 else variants[:1]):
            x = sample.input.clone() if isinstance(sample.input, torch.Tensor) else sample.input
            yield from calls_of(lambda: variant(x, *sample.args, **sample.kwargs))  # noqa: B023


def signature(op, args, kwargs):
    def short(x):
        return f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

    return f"{op}{pytree.tree_map(short, (args, kwargs))}"


def check_all(calls, device, most_for_each=10**9):
    """How many calls of each op had each outcome, and the failures."""
    outcomes, failures, seen = collections.defaultdict(collections.Counter), {}, set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for call in calls:
            key, counts = signature(*call), outcomes[name_of(call[0])]
            if key in seen or counts.total() >= most_for_each:
                continue
            seen.add(key)
            try:
                counts[check(*call, device, symbolic=bool(counts.total() % 2))] += 1
            except Exception as error:
                counts["fails"] += 1
                failures[key] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
                print(key[:300], failures[key], sep="\n    ", flush=True)
    return outcomes, failures


def database_calls(names, dtypes, most):
    from torch.testing._internal.common_methods_invocations import op_db

    own = {op.split(".")[1] for op in claimed()}
    for info, dtype in itertools.product(op_db, dtypes):
        is_relevant = info.name.replace(".", "_") in own or info.name.startswith(("nn.functional", "__"))
        if (info.name in names if names else is_relevant) and dtype in info.supported_dtypes("cpu"):
            with contextlib.suppress(
                RuntimeError, ImportError
            ):  # Some need LAPACK or SciPy for their samples.
                yield from sample_calls(info, dtype, most)


def main():
    from frontends.pytorch.op_cases import seeded_calls

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="of OpInfo entries; by default all")
    parser.add_argument("--device", default="cpu", help='"reference" runs NumPy in place of kernels')
    parser.add_argument("--samples", type=int, default=10**6, help="for each entry and dtype")
    parser.add_argument("--dtypes", default="float32,int64,bool")
    arguments = parser.parse_args()
    device = REFERENCE if arguments.device == "reference" else tallow.device(arguments.device)
    dtypes = [getattr(torch, name) for name in arguments.dtypes.split(",")]
    others, more = check_all(() if arguments.names else seeded_calls(), device)
    outcomes, failures = check_all(database_calls(arguments.names, dtypes, arguments.samples), device)
    covered = [op for op in claimed() if outcomes[op]["agrees"]]
    print(
        sum(outcomes.values(), collections.Counter()),
        f"of OpInfo's calls, on {len(covered)} of {len(claimed())} ops",
    )
    print("declined:", {op: counts["declined"] for op, counts in outcomes.items() if counts["declined"]})
    if not arguments.names:
        print("unchecked:", *(op for op in claimed() if op not in covered and not others[op]["agrees"]))
    return int(bool(failures or more))


if __name__ == "__main__":
    sys.exit(main())
