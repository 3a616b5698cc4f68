"""A call at new sizes or scalars is bound by a trace of its planner, and does exactly what a first call would."""

import math
import operator
import random
from functools import partial

import numpy as np
import pytest
from support.attention import assert_attention, random_qkv
from support.checking import assert_product, random_array
from support.dry_runs import DryRuns, phantom
from support.fusion import HOPPER
from support.tuning import Clock, keep_winners_in
from support.user_functions import relative

import nbkern
from nbkern import experimental as host
from nbkern import tile
from nbkern.launch import entry, plans
from nbkern.ops.experts.training import experts_backward, experts_forward
from nbkern.ops.gemm.grouped.padding import Padding, padded_rows
from nbkern.ops.gemm.grouped.terms import grouped_outer
from nbkern.ops.layers.gradients import linear_gradients
from nbkern.plan.dtypes import BY_NAME, bfloat16, bool_, complex64, complex128, float16, float32, float64, int8, int32
from nbkern.plan.layout import Layout
from nbkern.plan.packing import FORMATS, Packing, Storage

FP8 = BY_NAME["float8_e4m3fn"]
LEVELS = [(30, 40), (15, 20)]


@nbkern.epilogue
def summed(total, gain: nbkern.Scalar, step: nbkern.Scalar) -> tuple[nbkern.PerElement, nbkern.ColumnSum]:
    return total * gain + step, total


@nbkern.prologue
def centred(value, mean: nbkern.PerRow):
    return value - mean


@nbkern.score_mod
def sloped(score, batch, head, i, j, slope: nbkern.Scalar):
    return score + slope * (j - i)


@nbkern.elementwise
def blended(x, y, share):
    return share * x + (1 - share) * y


@nbkern.kernel(tile.Block(warps=1))
def fill(y: tile.Output(tile.float32, ndim=1), value: tile.float32, start: tile.int32):
    y[tile.block_index() * 32 + tile.thread_index()] = value + start


def packed(*shape):
    """With no memory, like a phantom."""
    packing = Packing.of(FORMATS["int4"], 128, float16, False, False)
    storage, weight = Storage(packing, *shape[-2:], shape[-1] // 2), nbkern.PackedWeight.__new__(nbkern.PackedWeight)
    memory = phantom(*shape[:-2], storage.bytes, dtype=int8)
    weight._hold(memory, Layout(shape, (*memory.strides[:-1], storage.pitch, 0), packing))
    return weight


def heads(length, count=8, dim=64, dtype=float16, batch=2):
    return phantom(batch, count, length, dim, dtype=dtype)


def with_gradient(function, q, k, lse, *others, **keywords):
    return partial(function, q, q, k, k, q, phantom(*lse, dtype=float32), *others, **keywords)


def varlen(function, n, rng):
    q, k, offsets = phantom(n, 8, 64), phantom(n, 2, 64), phantom(rng.choice([2, 3, 9, 17]), dtype=int32)
    if function is nbkern.attention_varlen:
        return partial(function, q, k, k, offsets, offsets, is_causal=True)
    return with_gradient(function, q, k, (8, n), offsets, offsets, is_causal=True)


def experts(n, dtype=float16):
    weight = phantom(8, 256, 256, dtype=dtype)
    return phantom(n, 256, dtype=dtype), phantom(n, 2, dtype=int32), phantom(n, 2), weight, weight, weight


def samples(n):
    return phantom(2, 1500, 8, 32), LEVELS, phantom(2, n, 8, 2, 4, 2), phantom(2, n, 8, 2, 4)


def in_place(n, rng):
    skip = phantom(n, 512)
    return partial(nbkern.linear, phantom(n, 256), phantom(512, 256), residual=skip, out=skip)


# Each gives a call, from a size and a generator.
CALLS = {
    "linear": lambda n, _: partial(nbkern.linear, phantom(n, 1024), phantom(768, 1024), phantom(768)),
    "linear, batched": lambda n, rng: partial(nbkern.linear, phantom(rng.randint(1, 5), n, 256), phantom(512, 256)),
    "linear, float32": lambda n, _: partial(
        nbkern.linear, *(phantom(*shape, dtype=float32) for shape in ((n, 1024), (768, 1024), (768,)))
    ),
    "linear, in place": in_place,
    "gated_linear": lambda n, _: partial(nbkern.gated_linear, phantom(n, 256), phantom(512, 256), phantom(512, 256)),
    "linear's gradients": lambda n, _: partial(
        linear_gradients, phantom(n, 512), phantom(n, 256), phantom(512, 256), True, True, np.float32, False
    ),
    "a weight's gradient": lambda n, _: partial(nbkern.matmul, phantom(n, 512).T, phantom(n, 256)),
    "matmul, repacked": lambda n, _: partial(nbkern.matmul, phantom(n, 77), phantom(77, 130)),
    "matmul, columns": lambda n, _: partial(nbkern.matmul, phantom(300, 64), phantom(n, 64).T, phantom(300, n)),
    "matmul, cluster split": lambda n, _: partial(
        nbkern.matmul, phantom(n, 512), phantom(512, 256), config=nbkern.GemmConfig(schedule="cluster_split_k")
    ),
    "matmul, float64": lambda n, _: partial(
        nbkern.matmul, phantom(n, 64, dtype=float64), phantom(64, 64, dtype=float64)
    ),
    "matmul, complex128": lambda n, _: partial(nbkern.matmul, phantom(n, 64, dtype=complex128), phantom(64, n)),
    "matmul, complex": lambda n, _: partial(nbkern.matmul, phantom(n, 64, dtype=complex64), phantom(64, 64)),
    "matmul, int8": lambda n, _: partial(nbkern.matmul, phantom(n, 256, dtype=int8), phantom(256, 256, dtype=int8)),
    "matmul, a vector": lambda n, _: partial(nbkern.matmul, phantom(64, n, dtype=float32), phantom(n, dtype=float32)),
    "einsum": lambda n, _: partial(nbkern.einsum, "bqhd,bkhd->bhqk", phantom(2, n, 8, 64), phantom(2, 256, 8, 64)),
    "einsum, nested": lambda n, _: partial(
        nbkern.einsum, "hicd,hdje->ijce", phantom(4, n, 32, 64), phantom(4, 64, 512, 32)
    ),
    "einsum, a chain": lambda n, _: partial(
        nbkern.einsum, "ijs,jk,kl,i->li", phantom(n, 64, 3), phantom(64, 16), phantom(16, 512), phantom(n)
    ),
    "tensordot, permuted": lambda n, _: partial(
        nbkern.tensordot, phantom(8, n, 32), phantom(32, 8, 128), ([0, 2], [1, 0])
    ),
    "gemm": lambda n, rng: partial(
        nbkern.gemm, phantom(n, 64), phantom(64, 128), phantom(128), alpha=rng.uniform(-2, 2), beta=rng.random()
    ),
    "gemm, complex": lambda n, rng: partial(
        nbkern.gemm, phantom(n, 64, dtype=complex64), phantom(64, 64), phantom(64), alpha=complex(1, rng.random())
    ),
    "epilogue": lambda n, rng: partial(
        nbkern.matmul, phantom(n, 64), phantom(64, 128), epilogue=summed(gain=rng.random(), step=n)
    ),
    "prologue": lambda n, _: partial(
        nbkern.matmul, phantom(n, 256), phantom(256, 512), prologue=centred(mean=phantom(n))
    ),
    "gemm_softmax": lambda n, rng: partial(nbkern.gemm_softmax, phantom(n, 64), phantom(64, 512), scale=rng.random()),
    "gemm_topk": lambda n, rng: partial(
        nbkern.gemm_topk, phantom(n, 64), phantom(50_000, 64).T, 10, bias=rng.random(), largest=False
    ),
    "gemm_topk, columns": lambda n, _: partial(nbkern.gemm_topk, phantom(90, 64), phantom(8 * n + 8, 64).T, 4),
    "gemm_topk, a router": lambda n, _: partial(nbkern.gemm_topk, phantom(2, n, 512), phantom(64, 512).T, 8),
    "gemm_layernorm_gemm": lambda n, _: partial(
        nbkern.gemm_layernorm_gemm, phantom(n, 64), phantom(64, 256), phantom(256), None, phantom(256, 128)
    ),
    "mlp": lambda n, _: partial(
        nbkern.mlp, phantom(2, n, 72), phantom(200, 72), phantom(64, 200), phantom(200), residual=phantom(2, n, 64)
    ),
    "mlp, wide": lambda n, _: partial(nbkern.mlp, phantom(8 * n, 256), phantom(1024, 256), phantom(256, 1024)),
    "linear, packed": lambda n, _: partial(nbkern.linear, phantom(n, 4096), packed(1024, 4096), phantom(1024)),
    "linear, packed, of other sizes": lambda n, _: partial(nbkern.linear, phantom(8, 512), packed(n, 512)),
    "grouped_matmul, packed": lambda n, _: partial(
        nbkern.grouped_matmul, phantom(n, 512), packed(8, 256, 512).mT, phantom(8, dtype=int32)
    ),
    "conv1d": lambda n, _: partial(
        nbkern.conv1d, phantom(2, n + 2, 128), phantom(256, 3, 128).mT, phantom(256), padding=1, layout="nhwc"
    ),
    "conv2d, planes": lambda n, _: partial(nbkern.conv2d, phantom(n, 3, 20, 20), phantom(64, 3, 7, 7), stride=2),
    "conv2d, depthwise": lambda n, _: partial(
        nbkern.conv2d, phantom(2, 9, n + 3, 32), phantom(32, 1, 3, 3), groups=32, layout="nhwc"
    ),
    "conv_transpose2d": lambda n, _: partial(
        nbkern.conv_transpose2d, phantom(2, n + 1, 8, 64), phantom(64, 64, 3, 3), stride=2, layout="nhwc"
    ),
    "conv_backward": lambda n, _: partial(
        nbkern.conv_backward,
        phantom(n, 8, 8, 64),
        phantom(n, 8, 8, 64),
        phantom(64, 64, 3, 3),
        padding=1,
        layout="nhwc",
    ),
    "scaled_matmul": lambda n, rng: partial(
        nbkern.scaled_matmul, phantom(n, 256, dtype=FP8), phantom(512, 256, dtype=FP8).T, rng.random(), rng.random()
    ),
    "scaled_matmul, blocks": lambda n, _: partial(
        nbkern.scaled_matmul,
        *(phantom(n, 512, dtype=FP8), phantom(256, 512, dtype=FP8).T),
        *(phantom(n, 4, dtype=float32), phantom(4, 2, dtype=float32)),
        block_a=(1, 128),
        block_b=(128, 128),
    ),
    "grouped_matmul": lambda n, _: partial(
        nbkern.grouped_matmul, phantom(n, 256), phantom(8, 512, 256).mT, phantom(8, dtype=int32)
    ),
    "grouped_matmul, routed": lambda n, _: partial(
        nbkern.grouped_matmul,
        *(phantom(n, 256), phantom(8, 512, 256).mT, phantom(8, dtype=int32)),
        gather=phantom(2 * n, dtype=int32),
        scatter=phantom(2 * n, dtype=int32),
    ),
    "quantize": lambda n, _: partial(nbkern.quantize, phantom(n, 512), np.int8, block=(1, 128)),
    "quantize, whole": lambda n, _: partial(nbkern.quantize, phantom(n, 512), np.int8),
    "rms_norm, in place": lambda n, _: partial(nbkern.rms_norm, x := phantom(n, 512), out=x),
    "rms_norm": lambda n, rng: partial(nbkern.rms_norm, phantom(2, n, 512), phantom(512), eps=rng.random()),
    "layer_norm, widths": lambda n, _: partial(
        nbkern.layer_norm, phantom(9, 8 * n), phantom(8 * n), phantom(8 * n), residual=phantom(9, 8 * n)
    ),
    "rope": lambda n, _: partial(
        nbkern.rope, heads(n), *[phantom(8192, 32, dtype=float32)] * 2, phantom(2, n, dtype=int32)
    ),
    "sample": lambda n, rng: partial(
        nbkern.sample,
        phantom(n, 8 * n + 8),
        seed=rng.getrandbits(63),
        offset=n,
        temperature=rng.random(),
        top_k=n + 1,
        top_p=phantom(n, dtype=float32),
    ),
    "attention, prompts": lambda n, _: partial(nbkern.attention, heads(n), heads(n, 2), heads(n, 2), is_causal=True),
    "attention, decoding": lambda n, rng: partial(
        nbkern.attention, heads(1), *[heads(5000, 2)[:, :, :n]] * 2, scale=rng.uniform(0.1, 1), softcap=30.0
    ),
    "attention, masked": lambda n, _: partial(nbkern.attention, *[heads(n)] * 3, phantom(2, 1, 1, n, dtype=bool_)),
    "attention, windowed": lambda n, rng: partial(
        nbkern.attention, *[heads(n)] * 3, window=(200, 0), score_mod=sloped(slope=rng.random()), return_lse=True
    ),
    "attention, dropout": lambda n, rng: with_gradient(
        nbkern.attention_backward, heads(n), heads(n, 2), (2, 8, n), dropout_p=0.1, seed=rng.getrandbits(63)
    ),
    "attention, of mask and sinks": lambda n, _: partial(
        with_gradient(nbkern.attention_backward, heads(n), heads(n, 2), (2, 8, n), phantom(8, n, n, dtype=float32)),
        sinks=phantom(8),
        return_grad_mask=True,
        return_grad_sinks=True,
    ),
    "attention, of operands": lambda n, rng: partial(
        with_gradient(nbkern.attention_backward, heads(n), heads(n, 2), (2, 8, n)),
        score_mod=relative(table=phantom(8, 2 * n + 1), slope=phantom(8), share=1.0, gain=rng.random()),
        return_grad_operands=["table", "slope"],
    ),
    "attention, float32": lambda n, _: partial(nbkern.attention, *[heads(n, dtype=float32)] * 3),
    "attention, paged": lambda n, _: partial(
        nbkern.attention_varlen,
        phantom(n, 8, 64),
        *[phantom(999, 16, 2, 64)] * 2,
        phantom(33, dtype=int32),
        None,
        page_table=phantom(32, n // 8 + 1, dtype=int32),
        kv_lengths=phantom(32, dtype=int32),
    ),
    "append_kv": lambda n, _: partial(
        nbkern.append_kv, heads(5000), heads(5000), heads(n), heads(n), phantom(2, dtype=int32)
    ),
    "rope_and_append": lambda n, _: partial(
        nbkern.rope_and_append,
        *(heads(it) for it in (5000, 5000, n, n, n)),
        *[phantom(5000, 16)] * 2,
        phantom(2, dtype=int32),
    ),
    "grouped_outer": lambda n, _: partial(grouped_outer, phantom(n, 256), phantom(n, 512), phantom(8, dtype=int32)),
    "mixture_of_experts": lambda n, _: partial(nbkern.mixture_of_experts, *experts(n)),
    "mixture_of_experts, kept": lambda n, _: partial(experts_forward, *experts(n, bfloat16)),
    "mixture_of_experts, gradients": lambda n, _: partial(
        experts_backward,
        *(phantom(*it, dtype=bfloat16) for it in ((n, 256), *((padded_rows(2 * n, 8), it) for it in (768, 256)))),
        phantom(Padding.length(2 * n, 8), dtype=int32),
        *experts(n, bfloat16),
    ),
    "attention_varlen": partial(varlen, nbkern.attention_varlen),
    "attention_backward": lambda n, _: with_gradient(nbkern.attention_backward, heads(n), heads(n, 2), (2, 8, n)),
    "attention_varlen_backward": partial(varlen, nbkern.attention_varlen_backward),
    "deformable_attention": lambda n, _: partial(nbkern.deformable_attention, *samples(n)),
    "deformable_attention_backward": lambda n, _: partial(
        nbkern.deformable_attention_backward, phantom(2, n, 256), *samples(n)
    ),
    "elementwise": lambda n, rng: partial(blended, phantom(n, 64), phantom(n, 1), rng.random()),
    "a ufunc, flat": lambda n, _: partial(operator.lt, phantom(n, dtype=int32), n),
    "a ufunc, in place": lambda n, _: partial(operator.iadd, phantom(n, 64), phantom(64, n).T),
    "assignment": lambda n, rng: partial(operator.setitem, phantom(5000, 64), slice(n), rng.uniform(1, 2)),
    "zeros": lambda n, _: partial(nbkern.zeros, (n, 3)),
    "astype": lambda n, _: partial(phantom(n, 77).astype, np.float32),
    "indexing": lambda n, _: partial(operator.getitem, phantom(9000, 64), phantom(n, dtype=int32)),
    "concatenate": lambda n, _: partial(np.concatenate, [phantom(2, n, 64), phantom(2, 1, 64)], 1),
    "mean, of all": lambda n, _: phantom(n, 512).mean,
    "sum, of columns": lambda n, _: partial(phantom(n, 512).sum, 0),
    "argmax, of rows": lambda n, _: partial(phantom(64, n).argmax, 1),
    "a kernel": lambda n, rng: partial(fill[-(-n // 32)], phantom(n, dtype=float32), rng.random(), n),
}


@pytest.fixture
def dry(monkeypatch):
    with nbkern.options(device="emulator"):
        yield DryRuns(monkeypatch)


def check_bound_calls(dry, name, sizes, rng):
    for size in sizes:
        call = CALLS[name](size, rng)
        assert dry.events_of(call) == dry.events_when_new(call), size


@pytest.mark.parametrize("name", CALLS)
def test_nearby_sizes_are_bound_without_the_planner(dry, name):
    rng = random.Random(name)
    sizes = rng.sample(range(1025, 1088), 36)
    check_bound_calls(dry, name, sizes[:24], rng)
    dry.long_ways = 0
    check_bound_calls(dry, name, sizes[24:], rng)
    assert dry.long_ways <= 4


@pytest.mark.parametrize(
    "card", ["H100", pytest.param("A100", marks=pytest.mark.full), pytest.param("T4", marks=pytest.mark.full)]
)
@pytest.mark.parametrize("count", [12, pytest.param(400, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CALLS)
def test_a_bound_call_does_what_a_first_call_would(dry, name, count, card):
    rng = random.Random(name)
    sizes = [int(math.exp(rng.uniform(0, 8.5))) for _ in range(count)]
    with nbkern.options(card=card):
        check_bound_calls(dry, name, [*sizes, 0, 1, 128, 129], rng)


TUNED = "linear, in place", "attention, decoding"


@pytest.mark.parametrize("name", [it if it in TUNED else pytest.param(it, marks=pytest.mark.full) for it in CALLS])
def test_so_does_a_tuned_one(dry, name, monkeypatch, tmp_path):
    keep_winners_in(tmp_path, monkeypatch)
    clock, rng = Clock(monkeypatch), random.Random(name)
    clock.seconds = lambda place, count, turn: 1.0 - 0.5 * (place == len(clock.contests) % count)
    with nbkern.options(tune=True):
        for _ in range(24):
            call = CALLS[name](rng.choice([40, 300, 1100]) + rng.randrange(30), rng)
            dry.events_of(call)  # which may time its class
            contests = len(clock.contests)
            assert dry.events_of(call) == dry.events_when_new(call) and len(clock.contests) == contests
    assert clock.contests or name not in TUNED


@pytest.mark.parametrize("rounds", [2, pytest.param(20, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CALLS)
def test_any_other_size_may_change_too(dry, monkeypatch, name, rounds):
    """Such as a head's width, from which the default scale comes."""
    rng, changed, real = random.Random(name), {}, phantom

    def resized(*shape, **keywords):
        return real(*(changed.setdefault(size, size) for size in shape), **keywords)

    monkeypatch.setitem(globals(), "phantom", resized)
    for _ in range(rounds):
        changed.clear()
        CALLS[name](150, rng)
        varying = rng.sample(sorted(changed), min(len(changed), rng.choice([1, 2, 2, 9])))
        for _ in range(6):
            changed.update({size: rng.choice([1, 2, 3, 8]) * rng.randint(1, max(2, size // 4)) for size in varying})
            check_bound_calls(dry, name, [150], rng)


@pytest.mark.parametrize(
    "call",
    [
        lambda: nbkern.gemm(phantom(70, 64), phantom(64, 64), alpha=1e39),
        lambda: nbkern.gemm(phantom(70, 72), phantom(64, 64), alpha=0.5),
        lambda: nbkern.gemm(phantom(2**31, 64), phantom(64, 64), alpha=0.5),
        lambda: nbkern.attention(*[heads(70)] * 3, scale=math.nan),
        lambda: nbkern.attention(heads(70), heads(70), heads(71), scale=0.5),
    ],
)
def test_what_the_planner_refuses_is_never_bound(dry, call):
    for size in range(65, 75):
        dry.events_of(partial(nbkern.gemm, phantom(size, 64), phantom(64, 64), alpha=1 / size))
        dry.events_of(partial(nbkern.attention, *[heads(size)] * 3, scale=1 / size))
    (refusal,) = dry.events_of(call)
    assert refusal.startswith("ValueError")


def test_an_out_whose_elements_meet_is_never_bound(dry):
    def call(rows, pitch):
        out = phantom(rows, 64)
        layout = host.Layout((rows, 64), (2 * pitch, 2), out._layout.dtype)
        out = nbkern.runtime.device_array.array_in(out._allocation, layout, out._address)
        return dry.events_of(partial(nbkern.matmul, phantom(rows, 64), phantom(64, 64), out))

    for step in range(8):
        call(65 + step, 64 + 64 * step)
    assert dry.long_ways < 8 and "share memory" in call(80, 32)[0]


@pytest.fixture
def may_give_up(monkeypatch):
    monkeypatch.setattr(plans.Plans, "_give_up", lambda plans, _: setattr(plans, "_is_traceable", False))


def test_calls_in_place_and_others_may_take_turns(dry):
    x, weight, skip, other = phantom(70, 64), phantom(64, 64), phantom(70, 64), phantom(70, 64)
    for out in [skip, other] * 4:
        call = partial(nbkern.linear, x, weight, residual=skip, out=out)
        assert dry.events_of(call) == dry.events_when_new(call)
    assert dry.long_ways == 2


def test_a_planner_that_cannot_be_traced_is_asked_for_each_size(dry, may_give_up):
    def plan(request):
        (rows,) = request.inputs[0].shape
        return host.ProgramBuilder(request, host.Layout.contiguous((len(str(rows)) + rows,), float32)).finish("none")

    operation = host.Operation("longer", ("x",), plan)
    for rows in (5, 6, 7, 8, 9, 10, 100):
        assert dry.events_of(partial(host.run, operation, (phantom(rows),)))[-1][0].shape == (len(str(rows)) + rows,)


@pytest.mark.parametrize("lengths", [(4, 8, 12, 16, 5, 6, 7), (5, 6, 7, 9, 4, 8, 10)])
def test_a_planner_may_catch_an_exception_from_its_arithmetic(dry, may_give_up, lengths):
    def plan(request):
        (rows,) = request.inputs[0].shape
        try:
            length = 60 // (rows % 4)
        except ZeroDivisionError:
            length = 1
        return host.ProgramBuilder(request, host.Layout.contiguous((length,), float32)).finish("none")

    operation = host.Operation("sixtieths", ("x",), plan)
    for rows in lengths:
        (result,) = dry.events_of(partial(host.run, operation, (phantom(rows),)))[-1]
        assert result.shape == ((1, 60, 30, 20)[rows % 4],)


def test_a_plan_that_stays_in_use_gets_launchers_of_its_own(dry):
    calls = [partial(nbkern.matmul, phantom(rows, 64), phantom(64, 64)) for rows in range(65, 72)]
    expected = [dry.events_of(call) for call in calls][-1]
    assert all(dry.events_of(calls[-1]) == expected for _ in range(100))
    first, second = (entry._repeats.get(key)._latest[1].launches for key in list(entry._repeats)[-2:])
    assert first[0][0] is not second[0][0]


def test_the_default_scale_follows_the_width_of_the_heads(dry):
    for dim in (24, 32, 40, 48, 56, 64):
        call = partial(nbkern.attention, *[heads(70, dim=dim)] * 3)
        assert dry.events_of(call) == dry.events_when_new(call), dim


def test_a_result_whose_width_was_pinned_has_a_plain_shape(dry):
    """PyTorch's allocator takes nothing else."""
    for step in range(12):
        q, k = (heads(length, dim=(64, 56)[step % 2]) for length in (70, 1025 + step))
        *_, results = dry.events_of(with_gradient(nbkern.attention_backward, q, k, (2, 8, 70)))
        assert {type(length) for layout in results for length in layout.shape} == {int}
    assert dry.long_ways < 12


@pytest.fixture
def long_ways(monkeypatch):
    calls, perform = [], entry.perform
    monkeypatch.setattr(entry, "perform", lambda call: calls.append(None) or perform(call))
    return calls


def test_bound_products_are_right(device, long_ways):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (64, 80), np.float16), random_array(rng, (80, 72), np.float16)
    rows, weights = map(nbkern.to_device, (a, b))
    for count in range(49, 59):
        assert_product(nbkern.to_host(nbkern.matmul(rows[:count], weights, config=HOPPER.config)), a[:count], b)
    assert len(long_ways) <= 3


def test_bound_attention_is_right(device, long_ways):
    q, k, v = random_qkv((), 2, 5, 60, 64, np.float16, key_heads=1)
    placed = [nbkern.to_device(it) for it in (q, k, v)]
    for keys in range(50, 58):
        results = nbkern.attention(placed[0], *(it[:, :keys] for it in placed[1:]), scale=4 / keys, return_lse=True)
        assert_attention(*map(nbkern.to_host, results), q, k[:, :keys], v[:, :keys], scale=4 / keys)
    assert len(long_ways) <= 3
