"""wgmma, mma.sync, ldmatrix and stmatrix. Operands are laid out here, element by element, as the ISA's figures say."""

import ml_dtypes
import numpy as np
import pytest
from emulator.harness import poisoned, registers, run, runs, wait

pytestmark = pytest.mark.usefixtures("device")
TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f64": np.float64}
B_AT, BARRIER = 16384, "smem+49152"


def random(shape, type, seed):
    values = np.random.default_rng(seed).normal(size=shape)
    return (values.astype(np.float16) if type == "tf32" else values).astype(TYPES[type])


def assert_is_product(got, a, b, c=0.0):
    """Tensor cores truncate as they add, so each term may cost a unit in the last place of the largest partial sum."""
    a, b = a.astype(float), b.astype(float)
    bound = (a.shape[-1] + 2) * np.finfo(got.dtype).eps * (np.abs(a) @ np.abs(b) + np.abs(c))
    assert (np.abs(got - (a @ b + c)) <= bound).all()


def move(verb, array, first, count, bits=32):
    """PTX that loads or stores a thread's `count` registers, which lie together in `array`."""
    letter, size = "r" if bits == 32 else "d", bits // 8
    pairs = [(f"{letter}{first + at}", f"[d39+{size * at}]") for at in range(count)]
    lines = [f"{verb}.global.b{bits} {', '.join(pair if verb == 'ld' else pair[::-1])};" for pair in pairs]
    return f"mad.wide.u32 d39, tid, {size * count}, {array}; {' '.join(lines)}\n"


def sum_places(threads, count):
    """The row and column of each thread's sums. Each warp has 16 rows."""
    thread, index = np.indices((threads, count))
    return thread // 32 * 16 + thread % 32 // 4 + index // 2 % 2 * 8, index // 4 * 8 + thread % 4 * 2 + index % 2


def a_registers(a, threads):
    per_register = max(4 // a.itemsize, 1)
    halves = min(len(a) // 8, 2)
    thread, register, element = np.indices((threads, a.size // threads // per_register, per_register))
    rows = thread // 32 * 16 + thread % 32 // 4 + register % halves * 8
    return a[rows, (register // halves * 4 + thread % 4) * per_register + element]


def shared_image(matrix, swizzle, mn_major):
    """The bytes of an operand given as (M or N, K), and its descriptor less the address."""
    lines = np.ascontiguousarray(matrix.T if mn_major else matrix).view(np.uint8)
    pitch = swizzle or 16
    atoms_across = -(-lines.shape[1] // pitch)
    across, down = 8 * pitch, 8 * pitch * atoms_across  # from one atom of 8 lines to the next
    image = np.zeros(len(lines) // 8 * down, np.uint8)
    line, byte = np.indices(lines.shape)
    chunk = byte % pitch // 16 ^ (line % 8 * pitch // 128 if swizzle else 0)
    image[line // 8 * down + byte // pitch * across + line % 8 * pitch + chunk * 16 + byte % 16] = lines
    leading, stride = (down, across) if mn_major and not swizzle else (across, down)
    return image, leading // 16 << 16 | stride // 16 << 32 | (0, 128, 64, 32).index(swizzle) << 62


def stage(a_image, a_descriptor, b_image, b_descriptor):
    """PTX that brings the images into shared memory, and leaves their descriptors in d1 and d2."""
    copy = "@p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    return f"""
        setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [{BARRIER}], 1; fence.proxy.async; bar.sync 0;
        @p0 mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], {a_image.size + b_image.size};
        {copy} [smem], [a], {a_image.size}, [{BARRIER}]; {copy} [smem+{B_AT}], [b], {b_image.size}, [{BARRIER}];
        {wait(BARRIER, 0)}
        and.b32 r199, smem, 0x3FFFF; shr.u32 r199, r199, 4; cvt.u64.u32 d0, r199;
        or.b64 d1, d0, {a_descriptor:#x}; add.u64 d2, d0, {b_descriptor + B_AT // 16:#x};
    """


def product(instructions, a, b, swizzle=128, a_major=False, b_major=False, c=None):
    """Runs wgmmas whose sums end in r0 and up. r190 to r193 hold A too."""
    count, (a_image, a_descriptor), (b_image, b_descriptor) = (
        b.shape[1] // 2,
        shared_image(a, swizzle, a_major),
        shared_image(b.T, swizzle, b_major),
    )
    places = sum_places(128, count)
    body = stage(a_image, a_descriptor, b_image, b_descriptor) + move("ld", "held", 190, 4)
    body += ("" if c is None else move("ld", "out", 0, count)) + instructions + move("st", "out", 0, count)
    out = poisoned((128, count), np.float32) if c is None else c[places]
    for result in runs(
        body, seeds=2, threads=128, shared=49160, a=a_image, b=b_image, held=a_registers(a, 128), out=out
    ):
        sums = np.empty((64, 2 * count), np.float32)
        sums[places] = result["out"]
        yield sums


def group(*wgmmas):
    return (
        f"wgmma.fence.sync.aligned; {' '.join(wgmmas)} wgmma.commit_group.sync.aligned; "
        "wgmma.wait_group.sync.aligned 0;"
    )


def wgmma(n, type, tail, first=0):
    return (
        f"wgmma.mma_async.sync.aligned.m64n{n}k{8 if type == 'tf32' else 16}.f32.{type}.{type} "
        f"{registers(first, n // 2)}, {tail};"
    )


@pytest.mark.parametrize(("a_major", "b_major"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_wgmma_follows_its_descriptors(swizzle, a_major, b_major):
    a, b = random((64, 16), "f16", 0), random((16, 128), "f16", 1)
    for sums in product(
        group(wgmma(128, "f16", f"d1, d2, 0, 1, 1, {a_major}, {b_major}")), a, b, swizzle, a_major, b_major
    ):
        assert_is_product(sums, a, b)


@pytest.mark.parametrize(
    ("type", "n", "transposes"), [("f16", 8, ", 0"), ("bf16", 88, ", 0"), ("bf16", 256, ", 0"), ("tf32", 24, "")]
)
def test_wgmma_accumulates_and_negates_with_a_in_registers(type, n, transposes):
    depth = 8 if type == "tf32" else 16
    a, b, c = random((64, depth), type, 0), random((depth, n), type, 1), random((64, n), "tf32", 2)
    for sums in product(group(wgmma(n, type, f"{registers(190, 4)}, d2, 1, -1, 1{transposes}")), a, b, c=c):
        assert_is_product(sums, -a, b, c)


def test_moves_of_sums_in_flight_are_renames():
    def moves(to, source, guard=""):
        return "".join(f"{guard} mov.b32 r{to + at}, r{source + at};" for at in range(4))

    a, b = random((64, 16), "f16", 0), random((16, 8), "f16", 1)
    instructions = f"""
        wgmma.fence.sync.aligned;
        {wgmma(8, "f16", "d1, d2, 0, 1, 1, 0, 0", 20)} {moves(10, 20, "@p0")} {moves(10, 20, "@!p0")}
        {wgmma(8, "f16", "d1, d2, 1, 1, 1, 0, 0", 10)} wgmma.commit_group.sync.aligned; {moves(0, 10)}
        wgmma.wait_group.sync.aligned 0;
    """
    for sums in product(instructions, a, b):
        assert_is_product(sums, np.hstack([a, a]), np.vstack([b, b]))


@pytest.mark.parametrize(
    ("type", "m", "k"),
    [
        ("f16", 16, 16),
        ("f16", 16, 8),
        ("bf16", 16, 16),
        ("tf32", 16, 8),
        ("tf32", 16, 4),
        ("f64", 8, 4),
        ("f64", 16, 4),
        ("f64", 16, 8),
        ("f64", 16, 16),
    ],
)
def test_mma_sync(type, m, k):
    sums, bits, letter = ("f64", 64, "d") if type == "f64" else ("f32", 32, "r")
    a, b, c = random((m, k), type, 0), random((k, 8), type, 1), random((m, 8), "f64" if bits == 64 else "tf32", 2)
    a_held, b_held, places = a_registers(a, 32), a_registers(b.T, 32), sum_places(32, m // 4)
    operands = [(0, m // 4), (10, a_held.shape[1]), (20, b_held.shape[1]), (0, m // 4)]
    body = "".join(
        move("ld", array, *operand, bits) for array, operand in zip(("out", "a", "b"), operands, strict=False)
    )
    body += (
        f"mma.sync.aligned.m{m}n8k{k}.row.col.{sums}.{type}.{type}.{sums} "
        f"{', '.join(registers(*it, letter) for it in operands)};"
    )
    got = np.empty_like(c)
    got[places] = run(body + move("st", "out", 0, m // 4, bits), a=a_held, b=b_held, out=c[places])["out"]
    assert_is_product(got, a, b, c)


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
class TestMatrixMoves:
    """Two warps; a thread's row is at smem + 16 * (tid ^ 5)."""

    ADDRESSES = "xor.b32 r10, tid, 5; mad.lo.u32 r10, r10, 16, smem; mad.lo.u32 r11, tid, 16, smem;"
    ROWS = np.arange(512, dtype=np.uint16).reshape(64, 8)

    def held(self, rows, count, transposes):
        matrices = rows[np.arange(64) ^ 5].reshape(2, 4, 8, 8)[:, :count]
        matrices = matrices.swapaxes(2, 3) if transposes else matrices
        return matrices.reshape(2, count, 32, 2).swapaxes(1, 2).reshape(64, count, 2)

    def test_ldmatrix(self, count, transposes):
        body = f"""
            {self.ADDRESSES} {move("ld", "rows", 4, 4)} st.shared.v4.b32 [r11], {registers(4, 4)}; bar.sync 0;
            ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposes}.shared.b16 {registers(0, count)}, [r10];
            {move("st", "out", 0, count)}
        """
        out = run(body, threads=64, shared=1024, rows=self.ROWS, out=poisoned((64, count, 2), np.uint16))["out"]
        assert (out == self.held(self.ROWS, count, transposes)).all()

    def test_stmatrix(self, count, transposes):
        body = f"""
            {self.ADDRESSES} {move("ld", "held", 0, count)}
            stmatrix.sync.aligned.m8n8.x{count}{".trans" * transposes}.shared.b16 [r10], {registers(0, count)};
            bar.sync 0; ld.shared.v4.b32 {registers(4, 4)}, [r11]; {move("st", "out", 4, 4)}
        """
        held = self.held(self.ROWS, count, transposes)
        out = run(body, threads=64, shared=1024, held=held, out=poisoned((64, 8), np.uint16))["out"]
        assert (self.held(out, count, transposes) == held).all()
