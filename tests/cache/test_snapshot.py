"""Whatever a function can read is noticed once it changes, and nothing else is."""

import sys
import types

import pytest

import nbkern
from nbkern.ops.functions.versions import Fresh

PRELUDE = "import array, collections, dataclasses, enum, functools, math, os, types, typing, numpy as np\n"
RECORD = "@dataclasses.dataclass(frozen=True)\nclass R:\n"
FIELDS = "@dataclasses.dataclass\nclass C: n: int\nc, d = C(1), C(1)\n"
SPACES = "c, d = types.SimpleNamespace(n=1), types.SimpleNamespace(n=1)\n"
OBJECT = "class C: pass\nc = C()\nc.n = 1\n"


@pytest.fixture
def define(monkeypatch):
    """The names of a user's module, which may import a second one, `helpers`."""

    def run(source):
        monkeypatch.setenv("NBKERN_TEST_GAIN", "1")
        monkeypatch.setattr(sys, "argv", ["program"])
        for name, text in (("helpers", "N = 1\ndef g(): return N"), ("users_kernel", PRELUDE + source)):
            module = types.ModuleType(name)
            monkeypatch.setitem(sys.modules, name, module)
            exec(compile(text, f"/project/{name}.py", "exec"), vars(module))
        return vars(module)

    return run


# Definitions, what `f` returns, and a change to that.
CHANGES = {
    "global": ("N = 1", "N", "N = 2"),
    "global of another type": ("N = 1", "N", "N = 1.0"),
    "global that comes to hide a builtin": ("", "max(1, 2)", "max = min"),
    "global that no longer hides one": ("max = min", "max(1, 2)", "del max"),
    "global of a comprehension": ("N = 1", "[N for _ in 'a']", "N = 2"),
    "closure": ("g = (lambda n: lambda: n)(1)", "g()", "g.__closure__[0].cell_contents = 2"),
    "closure's list": ("T = [1]\ng = (lambda t: lambda: t[0])(T)", "g()", "T[0] = 2"),
    "default": ("def g(n=1): return n", "g()", "g.__defaults__ = (2,)"),
    "default's item": ("T = [1]\ndef g(t=T): return t[0]", "g()", "T[0] = 2"),
    "keyword default": ("def g(*, n=1): return n", "g()", "g.__kwdefaults__['n'] = 2"),
    "helper's code": ("def g(): return 1", "g()", "g.__code__ = (lambda: 2).__code__"),
    "own code": ("", "1", "f.__code__ = (lambda: 2).__code__"),
    "function's attribute": ("def g(): pass\ng.n = 1", "g.n", "g.n = 2"),
    "item": ("D = {'gain': 1}", "D['gain']", "D['gain'] = 5"),
    "item by a computed key": ("D = {'ab': 1}\nK = 'a'", "D[K + 'b']", "D['ab'] = 5"),
    "new item": ("D = {}", "D.get('gain', 1)", "D['gain'] = 5"),
    "renamed key": ("D = {'a': 1}", "list(D)", "D['b'] = D.pop('a')"),
    "either dictionary": ("A, B = {'n': 1}, {'n': 1}", "(A if len(A) else B)['n']", "A['n'] = 2"),
    "nested containers": ("T = {'a': [(0, {'b': [1]})]}", "T['a'][0][1]['b'][0]", "T['a'][0][1]['b'][0] = 2"),
    "sign of a zero": ("T = [0.0]", "T[0]", "T[0] = -0.0"),
    "longer list": ("T = [1]", "len(T)", "T.append(1)"),
    "shorter list": ("T = [1, 1]", "len(T)", "T.pop()"),
    "command line": ("import sys", "sys.argv[-1]", "sys.argv[-1] += 'x'"),
    "attribute that hides __getattr__": ("class C:\n def __getattr__(s, n): return 1\nc = C()", "c.n", "c.n = 2"),
    "set": ("S = {1}", "2 in S", "S.add(2)"),
    "set of functions that read it": ("S = set()\nS |= {lambda: S for _ in 'abc'}", "len(S)", "S.pop()"),
    "ordered dictionary": ("D = collections.OrderedDict(a=1, b=2)", "list(D)", "D.move_to_end('a')"),
    "default dictionary": ("D = collections.defaultdict(int, a=1)", "D['a']", "D['a'] = 2"),
    "chain of dictionaries": ("D = {'a': 1}\nM = collections.ChainMap(D)", "M['a']", "D['a'] = 2"),
    "view of a dictionary": ("D = {'a': 1}\nM = types.MappingProxyType(D)", "M['a']", "D['a'] = 2"),
    "deque": ("T = collections.deque([1])", "T[0]", "T[0] = 2"),
    "buffer": ("T = array.array('f', [1])", "T[0]", "T[0] = 2"),
    "table": ("T = np.ones(3)", "T[1]", "T[:] *= 10"),
    "large table": ("T = np.zeros(10**6)", "T[654321]", "T[654321] = 1"),
    "strided table": ("B = np.ones((4, 4))\nT = B.T[::2]", "T[1, 1]", "B[1, 2] = 2"),
    "read-only view": ("B = np.ones(3)\nT = np.broadcast_to(B, 3)", "T[1]", "B[1] = 2"),
    "reshaped table": ("T = np.ones(4)", "len(T)", "T.resize((2, 2))"),
    "bfloat16 table": ("import ml_dtypes\nT = np.ones(3, ml_dtypes.bfloat16)", "T[1]", "T[1] = 2"),
    "table of objects": ("L = [1]\nT = np.array([None, L], object)", "T[1][0]", "L[0] = 2"),
    "table in a record": (RECORD + " t: object\nr = R(np.ones(2))", "r.t[0]", "r.t[0] = 2"),
    "table in a named tuple": ("p = collections.namedtuple('P', 't')(np.ones(2))", "p.t[0]", "p.t[0] = 2"),
    "record's method": ("G = 2\n" + RECORD + " def m(self): return G\nr = R()", "r.m()", "G = 5"),
    "record's operator": ("G = 2\n" + RECORD + " def __call__(self): return G\nr = R()", "r()", "G = 5"),
    "factory": ("G = 2\n" + RECORD + " n: int = dataclasses.field(default_factory=lambda: G)", "R().n", "G = 5"),
    "constructor": ("G = 2\nclass B:\n def __init__(self): self.n = G\nclass C(B): pass", "C().n", "G = 5"),
    "property": ("G = 2\nclass C:\n @property\n def p(self): return G\nc = C()", "c.p", "G = 5"),
    "cached property": (
        "class C:\n @functools.cached_property\n def p(self): return 1\nc = C()\nc.p",
        "c.p",
        "c.p = 2",
    ),
    "class method": ("class C:\n n = 1\n @classmethod\n def m(cls): return cls.n", "C.m()", "C.n = 2"),
    "inherited method": ("G = 2\nclass B:\n def m(self): return G\nclass C(B): pass\nc = C()", "c.m()", "G = 5"),
    "inherited attribute": ("class B: n = 1\nclass C(B): pass", "C.n", "B.n = 2"),
    "attribute that comes to hide a base's": ("class B: n = 1\nclass C(B): pass", "C.n", "C.n = 2"),
    "attribute that comes to hide a class's": ("class C: n = 1\nc = C()", "c.n", "c.n = 2"),
    "metaclass": ("class M(type): n = 1\nclass C(metaclass=M): pass", "C.n", "M.n = 2"),
    "object's attribute": (OBJECT, "c.n", "c.n = 2"),
    "object's class": ("class A: n = 1\nclass B: n = 2\nc = A()", "c.n", "c.__class__ = B"),
    "computed attribute": (OBJECT, "getattr(c, 'N'.lower())", "c.n = 2"),
    "optional attribute": (OBJECT, "getattr(c, 'm', 1)", "c.m = 2"),
    "__getattr__": ("D = {'n': 1}\nclass C:\n def __getattr__(_, k): return D[k]\nc = C()", "c.n", "D['n'] = 2"),
    "slot": ("class C: __slots__ = ('n',)\nc = C()\nc.n = 1", "c.n", "c.n = 2"),
    "namespace": ("c = types.SimpleNamespace(n=1)", "c.n", "c.n = 2"),
    "whole namespace": ("c = types.SimpleNamespace(n=1)", "sum(vars(c).values())", "c.n = 2"),
    "parsed arguments": ("import argparse\nc = argparse.Namespace(n=1)", "c.n", "c.n = 2"),
    "dataclass": ("@dataclasses.dataclass\nclass C: n: int\nc = C(1)", "dataclasses.astuple(c)", "c.n = 2"),
    "equal dataclasses": (FIELDS, "c == d", "c.n = 2"),
    "dataclass equal to a new one": (FIELDS, "C(1) != c", "c.n = 2"),
    "dataclass in a list": (FIELDS + "T = [d]", "c in T", "d.n = 2"),
    "dataclass's place in a list": (FIELDS + "T = [d, C(2)]", "T.index(c)", "c.n = 2"),
    "dataclass as a key": (FIELDS.replace("class\n", "class(unsafe_hash=True)\n"), "{d: 1}.get(c)", "c.n = 2"),
    "ordered dataclasses": (FIELDS.replace("class\n", "class(order=True)\n"), "d < c", "c.n = 2"),
    "dataclass with slots": (FIELDS.replace("class\n", "class(slots=True)\n"), "c == d", "c.n = 2"),
    "dataclass in a pattern": (FIELDS + "def g():\n match c:\n  case C(1): return 1", "g()", "c.n = 2"),
    "dataclass compared by its method": (FIELDS + "C.m = lambda a: a == C(1)", "c.m()", "c.n = 2"),
    "dataclasses within others": (FIELDS + "a, b = C(c), C(d)", "a == b", "c.n = 2"),
    "printed dataclass": (FIELDS, "f'{c}'", "c.n = 2"),
    "equal namespaces": (SPACES, "c == d", "c.n = 2"),
    "namespace with a new attribute": (SPACES, "c == d", "c.m = 2"),
    "namespaces compared by a helper": (SPACES + "def g(a, b): return a == b", "g(c, d)", "c.n = 2"),
    "namespaces that are attributes": (SPACES + "o = types.SimpleNamespace(c=c, d=d)", "o.c == o.d", "c.n = 2"),
    "namespaces compared by a function": (SPACES + "from operator import eq as g", "g(c, d)", "c.n = 2"),
    "equal arguments": ("from argparse import Namespace as N\nc, d = N(n=1), N(n=1)", "c == d", "c.n = 2"),
    "pickled object": (OBJECT + "import pickle\npickle.dumps(c)", "pickle.dumps(c)", "c.n = 2"),
    "bound method": ("class C:\n def m(self): return self.n\nc = C()\nc.n = 1\ng = c.m", "g()", "c.n = 2"),
    "bound method of a dictionary": ("D = {'n': 1}\ng = D.get", "g('n')", "D['n'] = 2"),
    "attribute getter": (OBJECT + "import operator\ng = operator.attrgetter('n')", "g(c)", "c.n = 2"),
    "member's method": ("G = 2\nclass E(enum.IntEnum):\n A = 1\n def m(self): return G", "E.A.m()", "G = 5"),
    "partial": ("g = functools.partial(lambda n: n, n=1)", "g()", "g.keywords['n'] = 2"),
    "wrapped helper": ("G = 2\ng = functools.wraps(abs)(lambda: G)", "g()", "G = 5"),
    "helper in a library's closure": (
        "import contextlib\nG = 2\n@contextlib.contextmanager\ndef g(): yield G",
        "g().__enter__()",
        "G = 5",
    ),
    "cached helper": ("G = 2\ng = functools.cache(lambda: G)", "g()", "G = 5\ng.cache_clear()"),
    "cleared cache": ("G = 2\ng = functools.cache(lambda: G)\ng()\nG = 5", "g()", "g.cache_clear()"),
    "cleared bounded cache": ("G = 2\ng = functools.lru_cache(4)(lambda: G)\ng()\nG = 5", "g()", "g.cache_clear()"),
    "cached object": ("g = functools.lru_cache(4)(lambda: [1])\ng()", "g()[0]", "g()[0] = 2"),
    "cached dictionary": ("g = functools.lru_cache(4)(lambda: {'n': 1})\ng()", "g()['n']", "g()['n'] = 2"),
    "module's attribute": ("import helpers", "helpers.N", "helpers.N = 2"),
    "other module's global": ("import helpers\nfrom helpers import g", "g()", "helpers.N = 2"),
    "module imported late": ("import helpers as h\ndef g():\n import helpers\n return helpers.N", "g()", "h.N = 2"),
    "environment": ("", "os.environ['NBKERN_TEST_GAIN']", "os.environ['NBKERN_TEST_GAIN'] = '2'"),
    "getenv": ("from os import getenv", "getenv('NBKERN_TEST_GAIN')", "os.environ['NBKERN_TEST_GAIN'] = '2'"),
    "context variable": ("import contextvars\nV = contextvars.ContextVar('V', default=1)", "V.get()", "V.set(2)"),
    "beside what has no digest": ("O, T = object(), [1]", "O and T[0]", "T[0] = 2"),
}


@pytest.mark.parametrize(("source", "result", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_makes_a_new_version_once(define, source, result, change):
    names = define(f"{source}\ndef f(): return {result}")
    fresh = Fresh(names["f"], lambda snapshot: (snapshot, repr(names["f"]())))
    old = fresh.current()
    assert fresh.current() is old and old[0].holds()
    exec(change, names)
    new = fresh.current()
    assert new[1] == repr(names["f"]()) != old[1]
    assert new[0].version != old[0].version
    assert fresh.current() is new and new[0].holds()


UNREAD = {
    "global": ("N = M = 1", "N", "M = 2"),
    "item": ("D = {'gain': 1, 'step': 0}", "D['gain']", "D['step'] += 1"),
    "attribute": (OBJECT + "c.step = 0", "c.n", "c.step += 1\nc.loss = 0.5"),
    "module's attribute": ("import helpers", "helpers.N", "helpers.M = 2"),
    "method for the host": ("G = 2\n" + RECORD + " n: int\n def save(self): open(G)\nr = R(1)", "r.n", "G = 5"),
    "attribute beside a comparison": (SPACES + "c.step = N = 0", "c.n == N", "c.step += 1"),
    "inner attribute beside one": (FIELDS + "c.m, N = d, 0\nD = {'a': c}", "D['a'].m.n == N", "c.step = d.step = 1"),
    "attribute of a helper's argument": (SPACES + "c.step = 0\ng = lambda it: it.n == 1", "g(c)", "c.step += 1"),
    "growing bounded cache": ("g = functools.lru_cache(2)(lambda n: (n, np.float32))", "g(1)", "g(7), g(8), g(9)"),
    "growing cache": ("g = functools.cache(lambda n: 2 * n)", "g(1)", "g(7)"),
    "table written alike": ("T = np.full(3, np.nan)", "T[0]", "T[:] = np.nan"),
    "log": ("import logging\nlog = logging.getLogger('mine')", "log.debug('a')", "logging.getLogger('b').debug('')"),
    "cached file": ("g = functools.cache(lambda: np.load('n'))", "g", ""),
    "method named as NumPy's": (OBJECT, "c.load(np.float32)", ""),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("source", "result", "change"), UNREAD.values(), ids=UNREAD)
def test_what_is_not_read_is_not_watched(define, source, result, change):
    names = define(f"{source}\ndef f(): return {result}")
    snapshot = Fresh(names["f"], lambda it: it).current()
    exec(change, names)
    assert snapshot.holds()


def test_a_users_module_may_have_the_name_of_one_of_pythons(define, monkeypatch):
    mine = types.ModuleType("profile")
    mine.__file__, mine.GAIN = "/project/profile.py", 2
    monkeypatch.setitem(sys.modules, "profile", mine)
    snapshot = Fresh(define("import profile\ndef f(): return profile.GAIN")["f"], lambda it: it).current()
    assert snapshot.fingerprint and snapshot.holds()
    mine.GAIN = 5
    assert not snapshot.holds()


def test_an_equal_value_makes_nothing_new_and_an_old_one_has_its_old_version(define):
    names = define("T = [1.5]\ndef f(): return T[0]")
    fresh = Fresh(names["f"], lambda snapshot: snapshot)
    first, versions = fresh.current(), []
    names["T"] = [float("1.5")]
    assert fresh.current() is first
    for names["T"][0] in (2.5, 1.5):
        versions.append(fresh.current().version)
    assert versions[0] != versions[1] == first.version


@pytest.mark.parametrize(
    "result", ["open('n').read()", "np.load('n')", "P.read_text()", "eval('N')", "globals()['N']", "load_ptx('n')"]
)
def test_what_no_guard_can_watch_is_made_anew_for_each_call(define, result):
    names = define(f"import pathlib\nP = pathlib.Path()\ndef load_ptx(_): pass\ndef f(): return {result}")
    fresh = Fresh(names["f"], lambda snapshot: snapshot.version)
    with pytest.warns(RuntimeWarning, match="f reads .* every call compiles it again"):
        assert fresh.current() != fresh.current()


@pytest.mark.parametrize(
    "change", ["f.__defaults__ = (2,)", "f.__kwdefaults__['m'] = 2", "f.__code__ = (lambda k, *, m: 0).__code__"]
)
def test_new_parameters_are_refused(define, change):
    names = define("T = np.ones(2)\ndef f(n=T, *, m=1): return n")
    fresh = Fresh(names["f"], lambda snapshot: snapshot)
    first = fresh.current()
    names["T"][0] = 2  # an argument, and no constant
    assert first.holds()
    exec(change, names)
    with pytest.raises(ValueError, match="f's parameters or their defaults have changed"):
        fresh.current()


@pytest.mark.parametrize(
    "source",
    [
        "import numba\n@numba.njit\ndef g(): return G",
        "from numba.cuda.extending import register_jitable\n@register_jitable\ndef g(): return G",
        "from numba.cuda.extending import overload\ndef g(): pass\noverload(g)(lambda: lambda: G)",
    ],
    ids=["njit", "jitable", "overload"],
)
def test_a_helper_that_numba_compiles_once_is_refused_while_it_reads_a_new_value(define, source):
    names = define(f"G, N = 2, 1\n{source}\ndef f(): return g() + N")
    fresh = Fresh(names["f"], lambda snapshot: snapshot.version)
    first = fresh.current()
    names["G"] = 5
    for _ in range(2):
        with pytest.raises(nbkern.Error, match="Something that g reads has changed"):
            fresh.current()
    names.update(G=2, N=3)
    assert fresh.current() != first


@pytest.mark.parametrize("change", ["m.gain = 5.0", "m.inner.gain = 5.0", "m.table.data[1] = 5"])
def test_a_pytorch_module_is_watched_only_where_it_is_read(define, change):
    pytest.importorskip("torch")
    names = define(
        "import torch\nm = torch.nn.Linear(2, 2)\nm.inner = torch.nn.ReLU()\nm.gain = m.inner.gain = m.step = 2.0\n"
        "m.register_buffer('table', torch.ones(2))\ndef f(): return m.gain * m.inner.gain * float(m.table[1])"
    )
    snapshot = Fresh(names["f"], lambda it: it).current()
    exec("m.step += 1\nm.weight.data += 1\nm(torch.ones(2))", names)
    assert snapshot.holds() and not snapshot.unguarded and len(snapshot.functions) < 10
    exec(change, names)
    assert not snapshot.holds()


@pytest.fixture
def library(monkeypatch):
    """Installs a chain of helpers, whose last reads `GAIN`."""

    def install(length):
        module = types.ModuleType("chain")
        module.__file__ = "/site-packages/chain.py"
        monkeypatch.setitem(sys.modules, "chain", module)
        links = "".join(f"def g{n}(): return chain.g{n - 1}()\n" for n in range(1, length))
        exec(f"import chain\nGAIN = 2\ndef g0(): return GAIN\n{links}", vars(module))
        return module

    return install


def test_a_large_library_is_watched_to_its_end(define, library):
    chain, names = library(100), define("import chain\ndef f(): return chain.g99()")
    fresh = Fresh(names["f"], lambda snapshot: [names["f"]()])
    assert fresh.current() == [2] and fresh.current() is fresh.current()
    chain.GAIN = 5
    assert fresh.current() == [5]


def test_a_library_too_large_to_watch_is_read_anew_for_each_call(define, library, monkeypatch):
    monkeypatch.setattr("nbkern.launch.cache.code_walk._MOST_LIBRARY_FUNCTIONS", 8)
    chain, names = library(10), define("import chain\ndef f(): return chain.g9()")
    fresh = Fresh(names["f"], lambda snapshot: names["f"]())
    with pytest.warns(RuntimeWarning, match="f reads over 8 functions of libraries such as chain"):
        for chain.GAIN in (2, 5):
            assert fresh.current() == chain.GAIN


@pytest.mark.filterwarnings("error")
def test_a_cache_in_front_of_such_a_library_is_enough(define, library, monkeypatch):
    monkeypatch.setattr("nbkern.launch.cache.code_walk._MOST_LIBRARY_FUNCTIONS", 8)
    chain, names = library(10), define("import chain\ng = functools.cache(lambda: chain.g9())\ndef f(): return g()")
    fresh = Fresh(names["f"], lambda snapshot: [names["f"]()])
    assert fresh.current() == [2] and fresh.current() is fresh.current()
    chain.GAIN = 5
    names["g"].cache_clear()
    assert fresh.current() == [5]


def test_a_reader_of_files_is_noticed_beside_its_cached_form(define):
    names = define("def h(): return open('n')\ng = functools.cache(h)\ndef f(): return g(), h()")
    with pytest.warns(RuntimeWarning, match="f reads a file"):
        Fresh(names["f"], lambda snapshot: snapshot).current()


def test_a_library_may_read_the_module_that_it_is_given(define, library):
    chain = library(1)
    exec("def gain_of(module): return module.GAIN", vars(chain))
    snapshot = Fresh(define("import chain\ndef f(): return chain.gain_of(chain)")["f"], lambda it: it).current()
    chain.GAIN = 5
    assert not snapshot.holds()


def test_a_compiler_that_fills_a_cache_changes_nothing_else(define):
    names = define("N = 2\ng = functools.cache(lambda: [N])\ndef f(): return g()[0]")
    snapshot = Fresh(names["f"], lambda it: it).current()
    names["f"]()
    assert snapshot.held_while_compiling() and not snapshot.holds()
    names["N"] = 5
    assert not snapshot.held_while_compiling()


FILLED = {
    "cached reader of a file": (
        "@functools.cache\ndef g(): return int(PATH.read_text())",
        "g()",
        "PATH.write_text('5'); g.cache_clear()",
    ),
    "cached property": ("class C:\n @functools.cached_property\n def n(self): return 2\nc = C()", "c.n", "c.n = 5"),
    "cached list": ("g = functools.cache(lambda: [2])", "g()[0]", "g()[0] = 5"),
    "cached table": ("g = functools.lru_cache(4)(lambda n: (0, np.full(n, 2)))", "g(3)[1][0]", "g(3)[1][:] = 5"),
    "cached object": ("g = functools.cache(lambda: types.SimpleNamespace(n=2))", "g().n", "g().n = 5"),
    "record's cached list": (
        RECORD + " @functools.cached_property\n def t(self): return [2]\nr = R()",
        "r.t[0]",
        "r.t[0] = 5",
    ),
}


@pytest.mark.parametrize(("source", "result", "change"), FILLED.values(), ids=FILLED)
def test_what_the_compiler_puts_into_a_cache_is_watched_too(define, tmp_path, source, result, change):
    names = define(f"{source}\ndef f(): return {result}")
    (path := tmp_path / "gain").write_text("2")
    names["PATH"] = path
    fresh = Fresh(names["f"], lambda snapshot: [names["f"]()])
    assert fresh.current() == [2] and fresh.current() is fresh.current()
    exec(change, names)
    assert fresh.current() == [5]
