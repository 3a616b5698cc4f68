"""Integer instructions against Python's unbounded integers."""

import operator

import numpy as np
import pytest
from emulator.harness import evaluate

pytestmark = pytest.mark.usefixtures("device")
COUNT = 512


def values(type, seed):
    """Edge cases, small numbers and random bits, mixed."""
    rng, dtype = np.random.default_rng(seed), np.dtype(f"{'i' if type[0] == 's' else 'u'}{int(type[1:]) // 8}")
    limits = np.iinfo(dtype)
    edges = rng.choice(np.array([0, 1, 2, 31, 32, 33, limits.max, limits.max // 2 + 1, limits.min], dtype), COUNT)
    anything = rng.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
    return np.choose(rng.integers(0, 4, COUNT), [edges, rng.integers(-8, 70, COUNT).astype(dtype), anything, anything])


def check(instruction, bits, types, reference):
    """A reference may give None where the result is unspecified."""
    operands = [values(type, seed) for seed, type in enumerate(types.split())]
    results = evaluate(instruction, bits, *operands).tolist()
    for result, *inputs in zip(results, *(operand.tolist() for operand in operands), strict=True):
        expected = reference(*inputs)
        assert expected is None or result == expected % 2**bits, inputs


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else None


def field(a, start, length, bits, signed):
    start, length = start & 255, length & 255
    sign = signed and length and a >> min(start + length - 1, bits - 1) & 1
    return sum((a >> start + i & 1 if i < length and start + i < bits else sign) << i for i in range(bits))


def parts(a, width, signed):
    return [field(a, start, width, 32, signed) for start in range(0, 32, width)]


def dot(xs, ys):
    return sum(x * y for x, y in zip(xs, ys, strict=True))


def permuted(a, b, selectors):
    pool, digits = (b << 32 | a).to_bytes(8, "little"), [selectors >> 4 * place & 15 for place in range(4)]
    return int.from_bytes(bytes(255 * (pool[d & 7] >> 7) if d & 8 else pool[d] for d in digits), "little")


BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul.lo": operator.mul,
    "min": min,
    "max": max,
    "div": quotient,
    "rem": lambda a, b: a - quotient(a, b) * b if b else None,
}


@pytest.mark.parametrize("type", ["s16", "u16", "s32", "u32", "s64", "u64"])
class TestEveryWidth:
    @pytest.mark.parametrize("name", BINARY)
    def test_arithmetic(self, type, name):
        check(f"{name}.{type} x, a, b", int(type[1:]), f"{type} {type}", BINARY[name])

    def test_high_product(self, type):
        bits = int(type[1:])
        check(f"mad.hi.{type} x, a, b, c", bits, f"{type} {type} {type}", lambda a, b, c: (a * b >> bits) + c)

    def test_shifts_clamp_their_count(self, type):
        bits = int(type[1:])
        check(f"shr.{type} x, a, b", bits, f"{type} u32", lambda a, b: a >> min(b, bits))
        check(f"shl.b{bits} x, a, b", bits, f"{type} u32", lambda a, b: a << min(b, bits))

    def test_comparisons(self, type):
        names = ["eq", "ne", "lt", "le", "gt", "ge"]
        steps = [f"setp.{name}.{type} p0, a, b; @p0 or.b32 x, x, {1 << at}" for at, name in enumerate(names)]
        relations = [getattr(operator, name) for name in names]
        check(
            "mov.b32 x, 0;" + ";".join(steps),
            32,
            f"{type} {type}",
            lambda a, b: sum(r(a, b) << at for at, r in enumerate(relations)),
        )


CASES = [
    ("mul.wide.s32 x, a, b", 64, "s32 s32", operator.mul),
    ("mul.wide.u16 x, a, b", 32, "u16 u16", operator.mul),
    ("dp4a.s32.u32 x, a, b, c", 32, "s32 u32 s32", lambda a, b, c: c + dot(parts(a, 8, True), parts(b, 8, False))),
    (
        "dp2a.hi.u32.s32 x, a, b, c",
        32,
        "u32 s32 s32",
        lambda a, b, c: c + dot(parts(a, 16, False), parts(b, 8, True)[2:]),
    ),
    ("mad.wide.u32 x, a, b, c", 64, "u32 u32 u64", lambda a, b, c: a * b + c),
    ("mad.lo.s32 x, a, -7, b", 32, "s32 s32", lambda a, b: b - 7 * a),
    ("mul24.lo.u32 x, a, b", 32, "u32 u32", lambda a, b: a % 2**24 * (b % 2**24)),
    ("add.sat.s32 x, a, b", 32, "s32 s32", lambda a, b: max(-(2**31), min(a + b, 2**31 - 1))),
    ("abs.s32 x, a", 32, "s32", abs),
    ("neg.s64 x, a", 64, "s64", operator.neg),
    ("sad.s32 x, a, b, c", 32, "s32 s32 s32", lambda a, b, c: abs(a - b) + c),
    (
        "add.cc.u32 r0, a, b; addc.cc.u32 r0, r0, c; addc.u32 x, 0, 0",
        32,
        "u32 u32 u32",
        lambda a, b, c: (a + b) % 2**32 + c + (a + b >> 32) >> 32,
    ),
    ("sub.cc.u64 d1, a, b; subc.u64 x, c, 0", 64, "u64 u64 u64", lambda a, b, c: c - (a < b)),
    (
        "mad.lo.cc.u32 r0, a, b, c; madc.hi.u32 r1, a, b, 0; mov.b64 x, {r0, r1}",
        64,
        "u32 u32 u32",
        lambda a, b, c: a * b + c,
    ),
    ("and.b64 d1, a, b; xor.b64 d1, d1, c; not.b64 x, d1", 64, "u64 u64 u64", lambda a, b, c: ~(a & b ^ c)),
    ("cnot.b32 x, a", 32, "u32", operator.not_),
    ("lop3.b32 x, a, b, c, 0xCA", 32, "u32 u32 u32", lambda a, b, c: a & b | ~a & c),
    ("popc.b64 x, a", 32, "u64", int.bit_count),
    ("clz.b32 x, a", 32, "u32", lambda a: 32 - a.bit_length()),
    ("clz.b64 x, a", 32, "u64", lambda a: 64 - a.bit_length()),
    ("bfind.s32 x, a", 32, "s32", lambda a: (~a if a < 0 else a).bit_length() - 1),
    ("bfind.shiftamt.u64 x, a", 32, "u64", lambda a: 64 - a.bit_length() if a else -1),
    ("brev.b32 x, a", 32, "u32", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("bfe.u32 x, a, b, c", 32, "u32 u32 u32", lambda a, b, c: field(a, b, c, 32, False)),
    ("bfe.s32 x, a, b, c", 32, "s32 u32 u32", lambda a, b, c: field(a, b, c, 32, True)),
    ("bfe.s64 x, a, b, c", 64, "s64 u32 u32", lambda a, b, c: field(a, b, c, 64, True) if max(b, c) < 256 else None),
    (
        "bfi.b32 x, a, b, c, e",
        32,
        "u32 u32 u32 u32",
        lambda a, b, c, e: b ^ (b ^ a << c % 256) & 2 ** (e % 256) - 1 << c % 256,
    ),
    ("bmsk.clamp.b32 x, a, b", 32, "u32 u32", lambda a, b: 2 ** min(b, 32) - 1 << min(a, 32)),
    ("szext.wrap.s32 x, a, b", 32, "s32 u32", lambda a, b: field(a, 0, b % 32, 32, True)),
    ("prmt.b32 x, a, b, c", 32, "u32 u32 u32", permuted),
    ("shf.l.wrap.b32 x, a, b, c", 32, "u32 u32 u32", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
    ("shf.r.clamp.b32 x, a, b, c", 32, "u32 u32 u32", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
    ("cvt.s64.s16 x, a", 64, "s16", int),
    ("cvt.u64.s32 x, a", 64, "s32", int),
    ("cvt.s32.s8 x, a", 32, "s32", lambda a: (a + 128) % 256 - 128),
    ("cvt.u16.u64 x, a", 16, "u64", int),
    ("cvt.sat.u8.s32 x, a", 32, "s32", lambda a: max(0, min(a, 255))),
    ("cvt.sat.s32.u64 x, a", 32, "u64", lambda a: min(a, 2**31 - 1)),
    (
        "mov.b32 {h0, h1}, a; mov.b64 x, {h1, h0, b, b}",
        64,
        "u32 u16",
        lambda a, b: a >> 16 | a % 2**16 << 16 | b << 32 | b << 48,
    ),
    ("set.lt.u32.s64 x, a, b", 32, "s64 s64", lambda a, b: -(a < b)),
    ("slct.b32.s32 x, a, b, c", 32, "u32 u32 s32", lambda a, b, c: a if c >= 0 else b),
    (
        "setp.eq.u32 p0, c, 1; setp.lo.or.u32 p1|p2, a, b, !p0; selp.b32 r0, 1, 0, p1; selp.b32 x, r0, 2, p2",
        32,
        "u32 u32 u32",
        lambda a, b, c: int(a < b or c != 1) if a >= b or c != 1 else 2,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].split()[0])
def test_instruction(case):
    check(*case)
