"""A compiled function gives what the plain one would, whatever it captured and however that changes.

Each case is a small program that defines `f(x)`, and a statement that turns its factor from 2 to 3.
"""

import pickle
import sys
import types

import numpy as np
import pytest

import tallow
from tallow import nn

PRELUDE = """
import abc, argparse, array, collections, contextlib, contextvars, copy, dataclasses, enum, functools, logging
import math, operator, os, pathlib, random, threading, time, types, typing, weakref
import numpy as np, tallow
from tallow import nn
from dataclasses import dataclass
class Plain:
    def __init__(self, k=2):
        self.k = k
c = Plain()
"""
TIMES_K = "\nf = lambda x: x * c.k"

WATCHED = {
    "class default": ("class C: k = 2\nc = C()" + TIMES_K, "c.k = 3"),
    "class attribute": ("class C: k = 2\nc = C()" + TIMES_K, "C.k = 3"),
    "base's attribute hidden": ("class B: k = 2\nclass C(B): pass\nc = C()" + TIMES_K, "C.k = 3"),
    "instance's attribute deleted": ("Plain.k = 3" + TIMES_K, "del c.k"),
    "metaclass": ("class M(type): k = 2\nclass c(metaclass=M): pass" + TIMES_K, "M.k = 3"),
    "slots": ("@dataclass(slots=True)\nclass C: k: int = 2\nc = C()" + TIMES_K, "c.k = 3"),
    "private slot": (
        "class C:\n __slots__ = ('__k',)\n k = property(lambda s: s.__k)\nc = C(); c._C__k = 2" + TIMES_K,
        "c._C__k = 3",
    ),
    "empty slot": ("class C: __slots__ = ('k',)\nc = C()\nf = lambda x: x * getattr(c, 'k', 2)", "c.k = 3"),
    "frozen dataclass": (
        "@dataclass(frozen=True)\nclass C: k: int = 2\nc = C()" + TIMES_K, "object.__setattr__(c, 'k', 3)"
    ),
    "make_dataclass": ("c = dataclasses.make_dataclass('C', [('k', int, 2)])()" + TIMES_K, "c.k = 3"),
    "dataclasses compared": (
        "@dataclass\nclass C: k: int = 2\na, b = C(), C()\nf = lambda x: x * (2 if a == b else 3)", "b.k = 0"
    ),
    "asdict": (
        "@dataclass\nclass C: k: int = 2\nc = C()\nf = lambda x: x * sum(dataclasses.astuple(c))", "c.k = 3"
    ),
    "new __dict__": (TIMES_K, "c.__dict__ = {'k': 3}"),
    "new class": ("class A: k = 2\nclass B: k = 3\nc = A()" + TIMES_K, "c.__class__ = B"),
    "namespace": ("c = types.SimpleNamespace(k=2)" + TIMES_K, "c.k = 3"),
    "argparse": ("c = argparse.Namespace(k=2)" + TIMES_K, "c.k = 3"),
    "getattr of a made name": ("c.w1 = 2\nf = lambda x: x * getattr(c, f'w{0 + 1}')", "c.w1 = 3"),
    "getattr's default": ("f = lambda x: x * getattr(c, 'other', 2)", "c.other = 3"),
    "getattr of a method": (
        "K = 2\nPlain.get_k = lambda s: K\nn = 'k'\nf = lambda x: x * getattr(c, 'get_' + n)()", "K = 3"
    ),
    "hasattr": ("f = lambda x: x * (3 if hasattr(c, 'other') else 2)", "c.other = None"),
    "AttributeError": (
        "def f(x):\n try: return x * c.other\n except AttributeError: return x * 2", "c.other = 3"
    ),
    "NameError": ("def f(x):\n try: return x * K\n except NameError: return x * 2", "K = 3"),
    "hidden builtin": ("f = lambda x: x * len('ab')", "len = lambda text: 3"),
    "vars": ("f = lambda x: x * sum(vars(c).values())", "c.k = 3"),
    "attrgetter": ("from operator import attrgetter as of\nf = lambda x: x * of('K'.lower())(c)", "c.k = 3"),
    "match": ("def f(x):\n match c:\n  case object(k=2): return x * 2\n return x * 3", "c.k = 0"),
    "__getattr__": (
        "d = {'k': 2}\nclass C:\n def __getattr__(s, n): return d[n] if n == 'k' else object.__name__.nil\n"
        "c = C()" + TIMES_K,
        "d['k'] = 3",
    ),
    "dict with attributes": ("class C(dict): __getattr__ = dict.get\nc = C(k=2)" + TIMES_K, "c['k'] = 3"),
    "__getitem__": ("Plain.__getitem__ = lambda s, n: s.k\nf = lambda x: x * c[0]", "c.k = 3"),
    "__float__": ("Plain.__float__ = lambda s: s.k * 1.0\nf = lambda x: x * float(c)", "c.k = 3"),
    "__array__": ("Plain.__array__ = lambda s, *a, **k: np.float32([s.k])\nf = lambda x: x * c", "c.k = 3"),
    "descriptor": (
        "class C: k = type('D', (), {'__get__': lambda *a: K})()\nK, c = 2, C()" + TIMES_K, "K = 3"
    ),
    "constructor": ("K = 2\nclass C:\n def __init__(s): s.k = K\nf = lambda x: x * C().k", "K = 3"),
    "keywords from a mapping": (
        "Plain.keys = lambda s: ['a'][:s.k - 2]\nPlain.__getitem__ = lambda s, n: 3\n"
        "f = lambda x: x * (lambda a=2: a)(**c)",
        "c.k = 3",
    ),
    "UserDict": ("d = collections.UserDict(k=2)\nf = lambda x: x * d['k']", "d['k'] = 3"),
    "UserList": ("d = collections.UserList([2])\nf = lambda x: x * d[0]", "d[0] = 3"),
    "ChainMap": (
        "top = {}\nd = collections.ChainMap(top, {'k': 2})\nf = lambda x: x * d['k']", "top['k'] = 3"
    ),
    "mapping proxy": ("d = {'k': 2}\np = types.MappingProxyType(d)\nf = lambda x: x * p['k']", "d['k'] = 3"),
    "defaultdict": ("d = collections.defaultdict(int, k=2)\nf = lambda x: x * d['k']", "d['k'] += 1"),
    "order of a dict": (
        "d = collections.OrderedDict(a=2, b=3)\nf = lambda x: x * [*d.values()][0]", "d.move_to_end('a')"
    ),
    "deque": ("d = collections.deque([2, 3])\nf = lambda x: x * d[0]", "d.rotate()"),
    "set": ("d = {2}\nf = lambda x: x * max(d)", "d.add(3)"),
    "long list": ("d = [2] * 5000\nf = lambda x: x * d[-1]", "d[-1] = 3"),
    "end of a long tuple": ("d = (0,) * 50000 + (c,)\nf = lambda x: x * d[-1].k", "c.k = 3"),
    "named tuple": ("d = collections.namedtuple('N', 'c')(c)\nf = lambda x: x * d.c.k", "c.k = 3"),
    "bound builtin": ("d = {'k': 2}\nget = d.get\nf = lambda x: x * get('k')", "d['k'] = 3"),
    "partial": ("f = functools.partial(lambda x, k: x * k, k=2)", "f.keywords['k'] = 3"),
    "default": ("def f(x, k=2): return x * k", "f.__defaults__ = (3,)"),
    "keyword default": ("def f(x, *, k=2): return x * k", "f.__kwdefaults__['k'] = 3"),
    "function's attribute": ("def f(x): return x * f.k\nf.k = 2", "f.k = 3"),
    "reloaded code": ("def f(x): return x * 2", "f.__code__ = (lambda x: x * 3).__code__"),
    "context manager": (
        "@contextlib.contextmanager\ndef g(): yield c.k\ndef f(x):\n with g() as k: return x * k", "c.k = 3"
    ),
    "enum": ("E = enum.Enum('E', {'A': 2, 'B': 3})\nc.e = E.A\nf = lambda x: x * c.e.value", "c.e = E.B"),
    "module": ("import settings\nf = lambda x: x * settings.K", "settings.K = 3"),
    "import inside": ("def f(x):\n import settings as s\n return x * s.K", "__import__('settings').K = 3"),
    "from inside": ("def f(x):\n from settings import K\n return x * K", "__import__('settings').K = 3"),
    "array's shape": ("a = np.zeros((2, 3))\nf = lambda x: x * len(a)", "a.resize((3, 2), refcheck=False)"),
    "record": ("a = np.array([(2,)], [('k', 'f4')])\nr = a[0]\nf = lambda x: x * r['k']", "a['k'] = 3"),
    "inner compiled function": ("g = tallow.compile(lambda x: x * c.k)\nf = lambda x: g(x)", "c.k = 3"),
    "config in a module": (
        "class M(nn.Module):\n def forward(s, x): return x * s.c.k\nf = M(); f.c = c", "c.k = 3"
    ),
    "a module's __dict__": (
        "class M(nn.Module):\n def forward(s, x): return x * s.k\nf = M(); f.k = 2", "vars(f).update(k=3)"
    ),
    "a module's class": (
        "class M(nn.Module):\n k = 2\n def forward(s, x): return x * s.k\nf = M()", "M.k = 3"
    ),
    "parameters in a list": (
        "m = nn.Module(); m.all = [tallow.tensor(2.0)]\nf = lambda x: x * sum(m.parameters())",
        "m.all.append(tallow.tensor(1.0))",
    ),
    "defaulted in the first call": (
        "c.k = None\ndef f(x):\n c.k = c.k or 2\n return x * c.k", "c.k = 3"
    ),
    "cached_property": (
        "class C:\n @functools.cached_property\n def k(s): return 2\nc = C()" + TIMES_K, "c.k = 3"
    ),
    "memo": ("d = {}\nf = lambda x: x * d.setdefault('k', 2)", "d['k'] = 3"),
}  # fmt: skip

UNWATCHED = {
    "large array": (
        "a = np.full(20000, 2, 'f4')\nf = lambda x: x * a[-1]", "a[-1] = 3", "a, an array of more"
    ),
    "object array": ("a = np.array([c])\nf = lambda x: x * a[0].k", "c.k = 3", "an array of objects"),
    "huge list": ("d = [2] * 50000\nf = lambda x: x * d[-1]", "d[-1] = 3", "items in containers, such as d"),
    "many objects": (
        "d = tuple(Plain() for _ in range(5000))\nf = lambda x: x * d[-1].k", "d[-1].k = 3", "4,096 variables"
    ),
    "torch": (
        "import torch\nt = torch.tensor(2.0)\nf = lambda x: x * t.item()", "t += 1", "torch|t, a Tensor"
    ),
    "bytearray": ("b = bytearray([2])\nf = lambda x: x * b[0]", "b[0] = 3", "b, a bytearray"),
    "array.array": ("b = array.array('i', [2])\nf = lambda x: x * b[0]", "b[0] = 3", "b, a"),
    "dict's view": ("d = {'k': 2}\nv = d.values()\nf = lambda x: x * sum(v)", "d['k'] = 3", "dict_values"),
    "weak reference": ("r = weakref.ref(c)\nf = lambda x: x * r().k", "c.k = 3", "r, a"),
    "thread-local": ("c = threading.local(); c.k = 2" + TIMES_K, "c.k = 3", "c, a _local"),
    "context variable": (
        "v = contextvars.ContextVar('v', default=2)\nf = lambda x: x * v.get()", "v.set(3)", "ContextVar"
    ),
    "cached settings": (
        "get = functools.cache(Plain)\nf = lambda x: x * get().k", "get().k = 3", "get, a _lru_cache_wrapper"
    ),
    "environment": ("f = lambda x: x * int(os.environ['K'])", "os.environ['K'] = '3'", "os.environ"),
    "getenv": ("f = lambda x: x * int(os.getenv('K'))", "os.environ['K'] = '3'", "os.getenv"),
    "globals": ("K = 2\nf = lambda x: x * globals()['k'.upper()]", "K = 3", "globals"),
    "eval": ("K = 2\nf = lambda x: x * eval('K')", "K = 3", "eval"),
    "file": (
        "p = pathlib.Path('k'); p.write_text('2')\nf = lambda x: x * int(p.read_text())",
        "p.write_text('3')",
        "p, a path",
    ),
    "np.load": ("np.save('k', 2)\nf = lambda x: x * np.load('k.npy')", "np.save('k', 3)", "load"),
}  # fmt: skip

# These differ from call to call by themselves.
MOVING = {
    "clock": "f = lambda x: x * (time.perf_counter_ns() % 9973)",
    "clock imported inside": "def f(x):\n from time import time_ns\n return x * (time_ns() % 99991)",
    "random": "f = lambda x: x * random.random()",
    "NumPy's random": "f = lambda x: x * np.random.rand()",
    "generator": "g = np.random.default_rng(0)\nf = lambda x: x * g.random()",
    "iterator": "g = iter(range(9))\nf = lambda x: x * next(g)",
    "queue": "d = list(range(9))\nf = lambda x: x * d.pop()",
    "decay": "c.k = 1.0\ndef f(x):\n c.k *= 0.5\n return x * c.k",
    "array updated": "a = np.zeros(1, 'f4')\nf = lambda x: x * np.add(a, 1, out=a)",
}

# And these must not pay for any of the above.
ORDINARY = {
    "libraries": (
        "f = lambda x: tallow.relu(x) * math.sqrt(np.float32(np.pi)) * functools.reduce(max, [1, 2])"
    ),
    "logging": "log = logging.getLogger('x')\ndef f(x):\n log.debug('traced'); print(end=''); return x + 1",
    "types": (
        "def f(x):\n assert isinstance(x, tallow.Tensor | typing.Sequence)\n return x.astype(np.float16)"
    ),
    "lock": "lock = threading.Lock()\ndef f(x):\n with lock: return x + 1",
    "attributes named as modules are": "c.time = c.random = c.input = 2\ndel time, random\n"
    "f = lambda x: x * c.time * c.random * c.input",
    "the rest of an application": "@dataclass\nclass App:\n k: int; log: list; rng: object; big: object\n"
    " def forward(s, x): return x * s.k\n def step(s): s.log.append(time.time())\n"
    "c = App(2, [], random.Random(), np.zeros(10**5)); f = c.forward; between = c.step",
    "arguments": "c = argparse.Namespace(k=2, path=pathlib.Path(), run=time.time)" + TIMES_K,
    "a module that loaded itself": "class M(nn.Module, abc.ABC):\n def __init__(s):\n  super().__init__()\n"
    "  s.born, s.weights, s.table = time.time(), nn.Weights.fresh(), np.random.rand(10**5)\n"
    "  s.layer = nn.Linear(1, 1, weights=s.weights)\n def forward(s, x): return s.layer(x)\nf = M()",
    "layers by name": "class M(nn.Module):\n def load(s): open('x')\n def forward(s, x):\n"
    "  return getattr(nn.functional, s.act)(getattr(s, f'layer{0}')(x))\n"
    "f = M(); f.layer0, f.act = nn.Linear(1, 1), 'relu'",
    "a layer's subclass": (
        "class M(nn.Linear):\n def forward(s, x): return super().forward(x) * 2\nf = M(1, 1)"
    ),
    "a number set again": "def f(x):\n c.k, c.shape = 1 / math.sqrt(2), x.shape\n return x * c.k\n"
    "f(tallow.ones(1))",
    "an enum": "class E(enum.IntEnum): A = 2\nf = lambda x: x * int(E.A)",
}  # fmt: skip


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("K", "2")
    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
    settings.K = 2

    def run(source):
        monkeypatch.setitem(sys.modules, "program", module := types.ModuleType("program"))
        exec(PRELUDE + source, vars(module))
        return vars(module)

    return run


def traced(function):
    """The result of one call, and whether it ran the function's Python."""
    with tallow.profile() as profile:
        value = function(tallow.ones(1)).item()
    return value, any(span.name == "trace" for span in profile._spans)


def finding(function):
    with tallow.profile() as profile:
        function(tallow.ones(1))
    return next((each for each in profile.findings if "tallow.compile" in each), None)


@pytest.mark.parametrize("source, change", WATCHED.values(), ids=WATCHED)
def test_a_change_is_noticed_and_nothing_else_costs_a_trace(program, source, change):
    names = program(source)
    function = tallow.compile(names["f"])
    for factor in (2, 3):
        assert [traced(function)[0], traced(function)[0], traced(function)] == [
            factor,
            factor,
            (factor, False),
        ]
        if factor == 2:
            exec(change, names)


@pytest.mark.parametrize("source, change, reason", UNWATCHED.values(), ids=UNWATCHED)
def test_what_can_not_be_watched_is_traced_again_and_the_profile_says_so(program, source, change, reason):
    names = program(source)
    function, constant = tallow.compile(names["f"]), tallow.compile(assume_constant=True)(names["f"])
    assert [traced(each)[0] for each in (function, function, constant)] == [2, 2, 2]
    exec(change, names)
    assert traced(function) == (3, True) and traced(constant) == (2, False)
    said = finding(function)
    assert any(part in said for part in reason.split("|")) and "assume_constant=True" in said
    assert finding(constant) is None


@pytest.mark.parametrize("source", MOVING.values(), ids=MOVING)
def test_what_moves_by_itself_goes_on_moving(program, source):
    function = tallow.compile(program(source)["f"])
    assert len({traced(function)[0] for _ in range(4)}) >= 3 and finding(function)


@pytest.mark.parametrize("source", ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_function_is_traced_once(program, source):
    names = program(source)
    function = tallow.compile(names["f"])
    assert finding(function) is None
    names.get("between", int)()
    assert traced(function) == (names["f"](tallow.ones(1)).item(), False)


def test_a_flag_for_the_first_call_holds_for_that_call(program):
    source = "Plain.first = True\ndef f(x):\n k, c.first = 2 if c.first else 3, False\n return x * k"
    function = tallow.compile(program(source)["f"])
    assert [traced(function) for _ in range(3)] == [(2, True), (3, True), (3, False)]


def test_functions_that_count_in_one_place_leave_each_other_alone(program):
    names = program("n = 0\ndef f(x):\n global n; n += 1; return x * c.k\ng = lambda x: f(x) + 1")
    functions = [tallow.compile(names[name]) for name in "fg"]
    assert [traced(each)[0] for each in functions * 3] == [2, 3] * 3 and names["n"] == 2


def test_the_profile_names_what_changed(program):
    names = program("m = nn.ELU()\nf = lambda x: m(x) * c.k")
    function = tallow.compile(names["f"])
    assert finding(function) is None
    names["c"].k = 3
    assert "because c.k had changed" in finding(function)
    names["m"].alpha = 3
    assert "because the module ELU" in finding(function)


def test_an_obstacle_that_is_gone_costs_nothing_more(program):
    names = program("a = np.ones(10**5, 'f4')\nf = lambda x: x * a[0]")
    function = tallow.compile(names["f"])
    assert [traced(function), traced(function)] == [(1, True)] * 2
    names["a"] = np.float32([2])
    assert [traced(function), traced(function)] == [(2, True), (2, False)]


def test_the_declaration_survives_pickling_and_nesting(program):
    inner = tallow.compile(
        program("a = np.ones(10**5, 'f4')\nf = lambda x: x * a[0]")["f"], assume_constant=True
    )
    layer = pickle.loads(pickle.dumps(tallow.compile(nn.LeakyReLU(), assume_constant=True)))
    for function in (tallow.compile(lambda x: inner(x)), layer):
        assert traced(function) == (1, True)
        layer._function.negative_slope = 2
        assert traced(function) == (1, False)
