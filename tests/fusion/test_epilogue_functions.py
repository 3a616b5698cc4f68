"""What a function may hold, how its mistakes are told, and that an edit never meets a stale kernel."""

import math
import runpy

import numpy as np
import pytest
from support.fusion import DOUBLE, HOPPER, Draw, check, ways
from support.fusion_functions import epilogue_call, matrices, per_column
from support.fusion_reference import mapped
from support.kernels import computes_in_float64
from support.marks import full
from support.processes import run_script

import nbkern
from nbkern import PerColumn, Scalar

SIZES = 70, 72, 40
COEFFICIENTS = 0.01, -0.3, 0.5
GAIN = 2.0


def leaky(x, slope=0.01):
    if x < 0:
        return slope * x
    return x


@nbkern.epilogue
def winding(acc, limit: Scalar):
    total = 0
    for coefficient in COEFFICIENTS:
        total = total * acc + coefficient
    size = abs(acc)
    while size > limit:
        size -= limit
    if acc > 1:
        total += math.log(acc) / 3
    elif acc < -1:
        total -= math.sqrt(-acc) - 1
    return total + min(size, limit - size) + leaky(acc) + max(acc, 0) ** 2 + math.exp(-acc * acc) * math.pi


def expected_winding(x, limit):
    size = np.abs(x) % limit
    tails = np.log(np.maximum(x, 1)) / 3 - np.sqrt(np.maximum(-x, 1)) + 1
    bends = np.minimum(size, limit - size) + np.maximum(x, x / 100) + np.maximum(x, 0) ** 2
    return np.polyval(COEFFICIENTS, x) + tails + bends + np.exp(-(x**2)) * np.pi


@ways([HOPPER, DOUBLE])
def test_branches_loops_and_helpers_stay_in_the_type_of_the_sums(device, way):
    def expected(acc, limit):
        return mapped(lambda x: expected_winding(x, limit), acc)

    call = epilogue_call(winding, expected, *matrices(SIZES, way.dtype), limit=0.7)
    report, _ = check(device, way, call, dtype=np.promote_types(way.dtype, np.float32))
    assert computes_in_float64(report.ptx) == (way == DOUBLE)


@pytest.mark.full
def test_the_functions_of_math(device):
    def many(acc):
        x = 1 + acc * acc
        smooth = math.tanh(acc) + math.erf(acc) + math.log1p(x) + math.log2(x) + math.expm1(-x) + math.atan(acc)
        return smooth, math.pow(x, 0.3) + math.hypot(acc, 2) + math.copysign(x, acc) + math.floor(acc) + 1 / x

    def expected(acc):
        return tuple(mapped(np.vectorize(lambda x, at=at: many(x)[at]), acc) for at in range(2))

    report, _ = check(device, HOPPER, epilogue_call(nbkern.epilogue(many), expected, *matrices(SIZES)), dtype="float32")
    assert not computes_in_float64(report.ptx)


@pytest.mark.full
def test_division_and_square_roots_are_correctly_rounded(device):
    @nbkern.epilogue
    def divided(acc, by: PerColumn):
        return acc / by, math.sqrt(by)

    rng = np.random.default_rng(0)
    by, (a, _) = (10 ** rng.uniform(-30, 30, 72)).astype(np.float32), matrices((70, 72, 72))
    identity = np.identity(72, np.float16)
    quotients, roots = nbkern.matmul(a, identity, epilogue=divided(by=by), dtype=np.float32, config=HOPPER.config)
    np.testing.assert_array_equal(quotients, a.astype(np.float32) / by)
    np.testing.assert_array_equal(roots, np.broadcast_to(np.sqrt(by), roots.shape))


@pytest.mark.full
@pytest.mark.parametrize("given", [(), ("bias",), ("bias", "gain")], ids=str)
def test_an_operand_with_a_default_may_be_left_out(device, given):
    @nbkern.epilogue
    def optional(acc, bias: PerColumn = None, gain: Scalar = 3.0):
        if bias is not None:
            acc += bias
        return acc * gain

    def expected(acc, bias=(0,), gain=3.0):
        return mapped(lambda x: (x + per_column(bias)) * gain, acc)

    operands = {"bias": Draw(np.float16, seed=1)(72), "gain": -0.5}
    check(device, HOPPER, epilogue_call(optional, expected, *matrices(SIZES), **{it: operands[it] for it in given}))


@pytest.mark.full
def test_a_function_may_give_only_a_reduction_and_be_passed_bare(device):
    @nbkern.epilogue
    def largest(acc) -> nbkern.RowMax:
        return abs(acc)

    call = epilogue_call(largest, lambda acc: mapped(np.abs, acc).max(-1), *matrices((70, 136, 40)))
    _, (got,) = check(device, HOPPER, call)
    bare = nbkern.matmul(*call.arrays.values(), epilogue=largest, config=HOPPER.config)
    np.testing.assert_array_equal(bare, got, strict=True)


def doubled(x):
    return 2 * x


def tripled(x):
    return 3 * x


@pytest.mark.parametrize("edit", ["global", full("closure"), full("helper"), full("helper's code")])
def test_an_edit_between_two_calls_gives_the_new_result(device, monkeypatch, edit):
    factor = 2.0

    @nbkern.epilogue
    def amplified(acc):
        return doubled(acc) * GAIN * factor

    a, b = matrices(SIZES)
    operands, bound = (nbkern.to_device(a), nbkern.to_device(b)), amplified()

    def assert_gain_is(gain):
        call = epilogue_call(amplified, lambda acc: mapped(lambda x: gain * x, acc), a, b)
        for epilogue in (amplified, amplified, bound, bound):  # a repeat takes the short way
            call.assert_gives(nbkern.to_host(nbkern.matmul(*operands, epilogue=epilogue, config=HOPPER.config)))

    assert_gain_is(8)
    if edit == "closure":
        factor = 3.0
    elif edit == "helper's code":
        monkeypatch.setattr(doubled, "__code__", tripled.__code__)
    else:
        monkeypatch.setitem(globals(), *{"global": ("GAIN", 3.0), "helper": ("doubled", tripled)}[edit])
    assert_gain_is(12)


@pytest.mark.full
def test_an_edit_between_two_processes_gives_the_new_result(device, tmp_path):
    script = f"""
        import runpy, sys, numpy as np, nbkern
        shifted, ones = runpy.run_path({str(tmp_path / "mine.py")!r})["shifted"], np.ones((16, 16), np.float16)
        with nbkern.options(device={device!r}):
            print(*np.unique(nbkern.matmul(ones, ones, epilogue=shifted)), "nbkern.compiler" in sys.modules)
    """
    printed = []
    for shift in (1, 2, 1):
        source = f"import nbkern\n@nbkern.epilogue\ndef shifted(acc):\n    return acc + {shift}\n"
        (tmp_path / "mine.py").write_text(source)
        printed.append(run_script(script, NBKERN_CACHE_DIR=str(tmp_path / "cache")))
    assert printed == ["17.0 True", "18.0 True", "17.0 False"]


MISTAKEN = """import math, nbkern
def helper(x):
    y = x + 1
    {in_helper}
@nbkern.{kind}
def mine(x):
    y = helper(x)
    {in_function}
"""


@pytest.mark.parametrize(
    ("kind", "place", "statement"),
    [
        ("epilogue", "in_function", "return y + misspelt"),
        ("epilogue", "in_helper", "return y.upper()"),
        full("epilogue", "in_function", "return y + 'text'"),
        full("epilogue", "in_function", "return math.exp(x, y)"),
        full("epilogue", "in_function", "return y[0]"),
        full("prologue", "in_function", "return math.nonesuch(y)"),
    ],
)
def test_a_mistake_is_told_at_its_line_in_a_few_lines(device, tmp_path, kind, place, statement):
    path, (a, b) = tmp_path / "mine.py", matrices(SIZES)
    path.write_text(
        MISTAKEN.format(kind=kind, **{"in_helper": "return y", "in_function": "return y", place: statement})
    )
    with pytest.raises(nbkern.Error) as caught:
        nbkern.matmul(a, b, **{kind: runpy.run_path(str(path))["mine"]}, config=HOPPER.config)
    message = str(caught.value)
    assert f"{path}:{4 if place == 'in_helper' else 8}" in message
    assert statement in message
    assert len(message.splitlines()) <= 8, message
