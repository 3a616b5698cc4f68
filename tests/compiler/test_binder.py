"""Hand-written routines are linked rightly, and a wrong call names the file and the routine."""

import numpy as np
import pytest
from support.kernels import assert_refused, evaluate, function_kernel, ptx_of

from nbkern.compiler import Parameter, PtxFile, device_function
from nbkern.errors import CompileError
from nbkern.plan.dtypes import float32, float64, int32, int64

own = PtxFile(
    "own.ptx",
    """
// pure
.func (.reg .${type} sums<${count}>) add_to_first(.reg .${type} sums<${count}>, .reg .${type} step)
{
    add.${type} sums0, sums0, step;  // sums1 and step in a comment
    ret;
}
.func (.reg .s32 result) triple_plus_one(.reg .s32 value)
{
    mov.s32 result, 1;
    mad.lo.s32 result, value, 3, result;
}
.func (.reg .s32 value) add_twice(.reg .s32 value, .reg .s32 step)
{
    add.s32 value, value, step;
    add.s32 value, value, step;
}
.func (.reg .pred flag, .reg .u32 count) count_down(.reg .pred flag, .reg .u32 count)
{
    .reg .pred again;
AGAIN:
    not.pred flag, flag;
    sub.u32 count, count, 1;
    setp.gt.u32 again, count, 2;
    @again bra AGAIN;
}
.func overwrite(.reg .b32 value)
{
    mov.b32 value, 0;
}
.func leave_early(.reg .pred test)
{
    @test ret;
    trap;
}
.func odd_type(.reg .b128 value)
{
}
""",
)
N = np.arange(1, 33, dtype=np.int32)


def test_tuples_fields_predicates_and_labels(device):
    def calls(n):
        first = own.add_to_first((n, 7), -1, type=int32, count=2)
        return *first, *own.count_down(n > 9, n), *own.count_down(True, 5), n

    turns = np.maximum(N - 2, 1)
    expected = N - 1, 7, (N > 9) ^ (turns % 2 == 1), N - turns, False, 2, N
    for got, wanted in zip(evaluate(device, calls, N), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_result_never_shares_a_register_with_a_parameter(device):
    @device_function
    def feed_back(n):
        a, b = n, n
        for _ in range(n % 8):
            a, b = own.triple_plus_one(a), own.add_twice(b, b)
        return a, b, own.add_twice(n, n)

    power = 3 ** (N % 8)
    np.testing.assert_array_equal(evaluate(device, feed_back, N), [N * power + power // 2, N * power, 3 * N])


def test_ordinary_ptx_is_taken_under_any_name(device):
    text = """
/* .func old() */
.func (.reg .s32 y) read(.reg .s32 x /* größe */, // (in bytes)
    .reg .s32 L1)
{
    add.s32 y, x, L1;  /* then ret */
    bra $L1;
    mov.s32 y, 0;
$L1:
}
.func (.reg .s32 y) name(.reg .s32 x)
{
    neg.s32 y, x;
}
"""
    file = PtxFile("größe$1.ptx", text)
    np.testing.assert_array_equal(evaluate(device, lambda n: [file.read(n, 5), file.name(n)], N), [N + 5, -N])


def test_only_a_pure_routine_is_dropped_when_unused():
    def calls(n):
        own.add_to_first((n,), 1, type=int32, count=1)
        own.triple_plus_one(n)
        return [n]

    ptx = ptx_of(function_kernel(calls, ["int32"]))
    assert "own.ptx: triple_plus_one" in ptx
    assert "add_to_first" not in ptx


WRONG_CALLS = {
    "own.add_twice(i)": r"own.ptx: add_twice: takes 2 arguments \(value, step\), but got 1",
    "own.add_twice(i, x)": "own.ptx: add_twice: argument step: float32 where int32 is needed",
    "own.add_twice(wide, i)": "own.ptx: add_twice: argument value: int64 where int32 is needed",
    "own.add_twice(i, 2**32)": "own.ptx: add_twice: argument step: 4294967296 does not fit",
    "own.add_twice(i, None)": "own.ptx: add_twice: argument step: None is not a number",
    "own.count_down(i, i)": "own.ptx: count_down: argument flag: int32 where bool is needed",
    "own.add_to_first((x,), i, type=float32, count=1)": "own.ptx: add_to_first: argument step: int32 where float32",
    "own.add_to_first((x,), double, type=float32, count=1)": "argument step: float64 where float32",
    "own.add_to_first((x,), x, type=float32, count=2)": "argument sums: needs a tuple of 2 registers, but got 1",
    "own.add_to_first((x,), x, count=1)": r"own.ptx: add_to_first: its fields are \['count', 'type'\]",
    "own.add_to_first((x,), x, type=float32, count=i)": "field count must be known at compile time",
    "own.overwrite(i)": "own.ptx: overwrite: it writes its parameter value",
    "own.leave_early(True)": "own.ptx: leave_early: .* `ret` can only come last",
    "own.odd_type(i)": "own.ptx: odd_type: '.reg .b128 value' is not",
    "own.missing(i)": "own.ptx has no routine missing; it has add_to_first, ",
}


@pytest.mark.parametrize(("statement", "reason"), WRONG_CALLS.items(), ids=list(WRONG_CALLS))
def test_a_wrong_call_names_file_and_routine(tmp_path, statement, reason):
    kinds = {"i": int32, "wide": int64, "x": float32, "double": float64}
    assert_refused(tmp_path, statement, reason, globals(), {name: Parameter(kind) for name, kind in kinds.items()})


def test_two_routines_of_one_name_are_refused():
    with pytest.raises(CompileError, match=r"bad\.ptx has two routines named f"):
        PtxFile("bad.ptx", ".func f() { }\n" * 2).f()
