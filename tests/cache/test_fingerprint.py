"""Whatever can change a kernel changes its fingerprint, or leaves it with none."""

import itertools
import sys
import textwrap
import types

import numpy as np
import pytest

from nbkern.launch.cache.fingerprint import fingerprint
from nbkern.plan import dtypes
from nbkern.plan.layout import Layout

PRELUDE = "import dataclasses, enum, functools, math, os, typing, numpy as np\n"
RECORD = "@dataclasses.dataclass(frozen=True)\nclass R:\n"


@pytest.fixture
def define(monkeypatch):
    """The fingerprint of `f` in a user's module, which may import a second one, `helpers`."""

    def run(source, helpers="", folder="/project"):
        for name, text in (("helpers", helpers), ("users_kernel", PRELUDE + source)):
            module = types.ModuleType(name)
            monkeypatch.setitem(sys.modules, name, module)
            exec(compile(text, f"{folder}/{name}.py", "exec"), vars(module))
        return fingerprint(module.f)

    return run


# Each has a `?` that is 1 in one version and 2 in the other.
EDITS = {
    "constant": "def f(): return ?",
    "global": "N = ?\ndef f(): return N",
    "global of a nested function": "N = ?\ndef f():\n def g(): return [N for _ in 'ab']\n return g",
    "global of a nested class": "N = ?\ndef f():\n class C: n = N\n return C",
    "global that hides a builtin": "max = ?\ndef f(): return max",
    "closure": "def make(n): return lambda: n\nf = make(?)",
    "default": "def f(n=?): return n",
    "keyword default": "def f(*, n=?): return n",
    "callee": "def g(): return ?\ndef f(): return g()",
    "recursion": "N = ?\ndef g(): return f() + N\ndef f(): return g()",
    "function attribute": "def f(): return f.n\nf.n = ?",
    "wrapped": "def g(): return ?\n@functools.wraps(math.exp)\ndef f(): return g()",
    "cached": "@functools.cache\ndef f(): return ?",
    "what a cached function remembers": "N = ?\nf = functools.cache(lambda: N)\nf()\nN = 0",
    "what a bounded one remembers": "N = ?\nf = functools.lru_cache(4)(lambda: N)\nf()\nN = 0",
    "partial": "f = functools.partial(max, ?)",
    "container": "T = {'a': [(0, {?})]}\ndef f(): return T",
    "container that holds itself": "T = [?]\nT.append(T)\ndef f(): return T",
    "array": "T = np.zeros(5000)\nT[2500] = ?\ndef f(): return T",
    "which library function": "g = [0, math.sin, math.cos][?]\ndef f(): return g(0)",
    "which ufunc": "g = [0, np.sin, np.cos][?]\ndef f(): return g(0)",
    "field": RECORD + " n: int\nf = R(?)",
    "field that is neither shown nor compared": RECORD
    + " n: int = dataclasses.field(repr=False, compare=False)\nf = R(?)",
    "field's factory": RECORD + " n: int = dataclasses.field(default_factory=lambda: ?)\nf = R",
    "method": RECORD + " def m(self): return ?\nf = R()",
    "property": RECORD + " @property\n def m(self): return ?\nf = R()",
    "static method": "class C:\n @staticmethod\n def m(): return ?\ndef f(): return C.m()",
    "bound method": "class C:\n def m(self): return self.n\nc = C()\nc.n = ?\nf = c.m",
    "base class": "class B: n = ?\nclass C(B): pass\ndef f(): return C.n",
    "slot": "class C: __slots__ = ('n',)\nf = C()\nf.n = ?",
    "named tuple": "class P(typing.NamedTuple):\n n: int\nf = P(?)",
    "enum": "class E(enum.Enum): A = ?\nf = E.A",
    "annotation": "Role = [0, int, float][?]\ndef f(x: Role): return x",
    "annotation as text": "Role = [0, int, float][?]\ndef f(x: 'tuple[Role]'): return x",
    "device function": "from numba import cuda\nN = ?\n@cuda.jit(device=True)\ndef g(): return N\ndef f(): return g()",
    "device function's option": "from numba import cuda\nf = cuda.jit(device=True, fastmath=? > 1)(lambda: 0)",
    "numba type": "from numba import types\nT = types.UniTuple(types.int32, ?)\ndef f(): return T",
    "intrinsic": "from numba.cuda.extending import intrinsic\n@intrinsic\ndef f(context): return ?",
    "overload": "from numba.cuda.extending import overload\ndef f(): pass\n@overload(f)\ndef g(): return lambda: ?",
}


@pytest.mark.parametrize("source", EDITS.values(), ids=EDITS)
def test_an_edit_changes_it_and_a_move_does_not(define, source):
    one, two = (define(source.replace("?", digit)) for digit in "12")
    assert None not in (one, two)
    assert one != two
    assert define(source.replace("?", "1"), folder="/elsewhere") == one


@pytest.mark.parametrize(
    "source",
    [
        "import helpers\ndef f(): return helpers.g()",
        "from helpers import g\ndef f(): return g()",
        "def f():\n import helpers\n return helpers.N",
        "def f():\n from helpers import g\n return g()",
        "import helpers\ndef read(module): return module.N\ndef f(): return read(helpers)",
    ],
)
def test_it_follows_reads_into_another_module(define, source):
    helpers = "N = {}\nUNREAD = {}\ndef g(): return N"
    first = define(source, helpers.format(1, 1))
    assert first is not None
    assert define(source, helpers.format(2, 1)) not in (first, None)
    assert define(source, helpers.format(1, 2)) == first


def test_line_numbers_count(define):
    bodies = ["def f():\n return 1", "\ndef f():\n return 1", "def f():\n\n return 1"]
    assert len({define(body) for body in bodies}) == 3


def test_values_that_compare_or_print_alike_differ():
    values = [
        *(1, True, 1.0, 1 + 0j, "1", b"1", np.int32(1), np.int64(1), np.float32(1), np.array(1), np.array([1])),
        *(0, False, 0.0, -0.0, None, (), [], {}, set(), ((),), (1, 2), [1, 2], {1, 2}, {1: 2}, [(1, 2)]),
        *(((1,), 2), (1, (2,)), ("a", "b"), ("ab",), np.dtype("<f4"), np.dtype(">f4"), np.float32, float),
        *(dtypes.float16, dtypes.bfloat16, Layout((1,), (2,), dtypes.float16), Layout((True,), (2,), dtypes.float16)),
    ]
    for one, other in itertools.combinations(values, 2):
        assert fingerprint(one) not in (fingerprint(other), None), (one, other)


def test_equal_settings_agree_whether_or_not_they_are_one_object():
    layout, twin = (Layout.contiguous((2, 3), dtypes.DType("float16", 16, "float", "f16")) for _ in range(2))
    assert fingerprint((layout, twin)) == fingerprint((layout, layout))
    assert fingerprint(layout.dtype) == fingerprint(dtypes.float16)


UNSOUND = {
    "environment": "def f(): return os.environ['N']",
    "imported environment": "from os import environ\ndef f(): return environ['N']",
    "environment imported late": "def f():\n import os\n return os.getenv('N')",
    "clock": "from time import time\ndef f(): return time()",
    "random": "def f(): return np.random.rand()",
    "generator": "R = np.random.default_rng()\ndef f(): return R.random()",
    "file": "def f(): return open('n').read()",
    "array file": "def f(): return np.load('n')",
    "path": "import pathlib\nP = pathlib.Path('n')\ndef f(): return P.read_text()",
    "PTX file read late": "def f(bind): return bind('mine.ptx')",
    "eval": "def f(): return eval('N')",
    "globals": "def f(): return globals()['N']",
    "computed attribute": "import helpers\ndef f(name): return getattr(helpers, name)",
    "iterator": "I = iter([1, 2])\ndef f(): return next(I)",
    "address": "f = object()",
    "lock": "import threading\nf = threading.Lock()",
    "object array": "f = np.array([None])",
    "hidden state": "import collections\nclass D(collections.deque): pass\nf = D([1])",
    "missing module": "def f(): import no_such_module",
}


@pytest.mark.parametrize("source", UNSOUND.values(), ids=UNSOUND)
def test_what_can_change_unseen_has_none(define, source):
    assert define(source) is None


def test_it_is_the_same_in_every_process(python, output_of):
    script = PRELUDE + textwrap.dedent("""
        from nbkern.launch.cache.fingerprint import fingerprint
        class Mode(enum.Flag):
            A, B = 1, 2
        @dataclasses.dataclass(frozen=True)
        class Settings:
            tags: frozenset[str] = frozenset("abcdefgh")
            scale: typing.Any = math.exp
            mode: Mode | None = Mode.A | Mode.B
        def f(settings=Settings()):
            return settings.mode in {"x", "y", "z", Mode.A}
        print(fingerprint(f))
    """)
    (only,) = {output_of(python(script, PYTHONHASHSEED=seed)) for seed in "123"}
    assert len(only) == 64
