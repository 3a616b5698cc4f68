"""Gradients through a user's epilogues, prologues and elementwise functions, against the same formulas in PyTorch."""

import copy
import gc
import math

import pytest
from support.marks import full
from support.pytorch import assert_near, check_gradients, random_tensors, torch

import nbkern
import nbkern.torch as nt
from nbkern import ColumnMax, ColumnSum, PerColumn, PerElement, PerRow, RowMax, RowSum, Scalar, fast

F = torch.nn.functional


@nbkern.epilogue
def gated(acc, shift: PerColumn, gain: PerRow, skip: PerElement, *, rate: Scalar = 0.5):
    return fast.silu(rate * (acc + shift)) * gain + skip * skip


@nbkern.prologue
def centred(x, mean: PerRow, gain: PerColumn, noise: PerElement | None = None):
    return math.tanh(x - mean) * gain if noise is None else math.tanh(x - mean) * gain * noise


@nbkern.epilogue
def with_statistics(acc, gain: PerColumn) -> tuple[PerElement, RowSum, ColumnSum, RowMax, ColumnMax]:
    return acc * gain, acc * acc, math.sin(acc) * gain, acc * gain, min(acc, 0.5)


@nt.elementwise
def snake(x, rate, mask=True, *, power=2):
    wave = math.sin(rate * x) ** power / rate
    return x + wave if mask else 0.0, wave, x > 0


def layer(a, b, shift, gain, skip, rate, mean, scale):
    epilogue = gated(shift=shift, gain=gain, skip=skip, rate=rate)
    return nt.matmul(a, b, epilogue=epilogue, prologue=centred(mean=mean, gain=scale))


def plain_layer(a, b, shift, gain, skip, rate, mean, scale):
    if a.ndim == 1:
        return plain_layer(a[None], b, shift, gain[..., None], skip[..., None, :], rate, mean[..., None], scale)[
            ..., 0, :
        ]
    if b.ndim == 1:
        return plain_layer(a, b[:, None], shift[..., None], gain, skip[..., None], rate, mean, scale)[..., 0]
    product = (torch.tanh(a - mean[..., None]) * scale[..., None, :]) @ b
    return F.silu(rate * (product + shift[..., None, :])) * gain[..., None] + skip * skip


SHAPES = {
    "matrices": [(5, 4), (4, 3), (3,), (5,), (5, 3), (), (5,), (4,)],
    "a batch": [(2, 5, 4), (4, 3), (2, 3), (5,), (5, 3), (), (2, 5), (4,)],
    "a broadcast a": [(5, 4), (2, 4, 3), (3,), (1,), (2, 5, 1), (), (5,), (2, 4)],
    "a vector a": [(4,), (2, 4, 3), (3,), (2,), (3,), (), (), (4,)],
    "a vector b": [(5, 4), (4,), (), (5,), (5,), (), (5,), (4,)],
    "no rows": [(0, 4), (4, 3), (3,), (0,), (0, 3), (), (0,), (4,)],
    "no terms": [(5, 0), (0, 3), (3,), (5,), (5, 3), (), (5,), (0,)],
}


def layer_operands(place, name="matrices"):
    return random_tensors(place, torch.float64, *SHAPES[name])


@pytest.mark.parametrize("name", ["matrices", *map(full, list(SHAPES)[1:])])
def test_every_operand_of_a_product_has_its_gradient(place, name):
    check_gradients(layer, plain_layer, *layer_operands(place, name))


@pytest.mark.full
def test_gradcheck(place):
    assert torch.autograd.gradcheck(layer, layer_operands(place), fast_mode=True)
    assert torch.autograd.gradcheck(lambda *x: snake(*x)[:2], random_tensors(place, torch.float64, (5, 3), (3,)))


@pytest.mark.full
@pytest.mark.parametrize("wanted", [(0,), (1,), (3,), (6,)], ids=str)
def test_only_the_wanted_gradients_are_made(place, monkeypatch, wanted):
    operands = [x.detach() for x in layer_operands(place)]
    leaves = [operands[at].requires_grad_() for at in wanted]
    total, expected = layer(*operands).sum(), torch.autograd.grad(plain_layer(*operands).sum(), leaves)
    products, matmul = [], nbkern.matmul
    monkeypatch.setattr(nbkern, "matmul", lambda *x, **y: products.append(x) or matmul(*x, **y))
    assert_near(*torch.autograd.grad(total, leaves), *expected, torch.float64)
    assert len(products) == (1 if wanted == (3,) else 2)


@nbkern.epilogue
def scaled(acc, gain: PerElement):
    return acc * gain


def test_a_float32_operand_has_a_gradient_beyond_the_range_of_a_float16_product(place):
    a, b = (torch.full(it, 30, dtype=torch.float16, device=place, requires_grad=True) for it in ((4, 8), (8, 8)))
    gain = torch.full((4, 8), 2.0**-10, device=place, requires_grad=True)
    (16 * nt.matmul(a, b, epilogue=scaled(gain=gain))).sum().backward()
    assert (gain.grad == 16 * 7200).all() and (a.grad == 16 * 240 * 2.0**-10).all()


@pytest.mark.full
def test_a_prologue_alone_on_integers(place):
    b, mean, gain, noise = random_tensors(place, torch.float64, (4, 3), (5,), (4,), (5, 4))
    codes = torch.arange(20, dtype=torch.int8).reshape(5, 4) % 3
    check_gradients(
        lambda b, mean, gain, noise: nt.matmul(codes.to(place), b, prologue=centred(mean=mean, gain=gain, noise=noise)),
        lambda b, mean, gain, noise: (torch.tanh(codes - mean[:, None]) * gain * noise) @ b,
        *(b, mean, gain, noise),
    )


@pytest.mark.full
@pytest.mark.parametrize("used", [(0, 1, 2, 3, 4), (1,)], ids=str)
def test_gradients_flow_through_reductions(place, used):
    def joined(results):
        return torch.cat([results[at].flatten() for at in used])

    def plain(a, b, gain):
        acc = a @ b
        capped = acc.clamp(max=0.5)  # its maxima tie
        return joined(
            (acc * gain, (acc * acc).sum(-1), (acc.sin() * gain).sum(-2), (acc * gain).amax(-1), capped.amax(-2))
        )

    def fused(a, b, gain):
        return joined(nt.matmul(a, b, epilogue=with_statistics(gain=gain)))

    a, b, gain = random_tensors(place, torch.float64, (2, 5, 4), (4, 3), (3,))
    if used == (1,):
        check_gradients(lambda a, b: fused(a, b, gain.detach()), lambda a, b: plain(a, b, gain.detach().cpu()), a, b)
    else:
        check_gradients(fused, plain, a, b, gain)


@pytest.mark.full
def test_it_trains_on_the_tensor_cores_under_autocast(place, paths):
    a, b, *others = random_tensors(
        place, torch.float32, (2, 40, 64), (64, 72), (72,), (40,), (40, 72), (), (40,), (64,)
    )
    with torch.autocast(place, torch.bfloat16):
        result = check_gradients(layer, plain_layer, a, (b.detach() / 8).requires_grad_(), *others)
    assert result.dtype == torch.bfloat16
    assert paths == {"matmul": {"sm90"}}


def waves(x, rate):
    first, second, is_positive = snake(x, rate, mask=x.detach() < 1, dtype=(None, None, torch.bool))
    assert not is_positive.requires_grad
    return first + second * is_positive


def plain_waves(x, rate):
    wave = torch.sin(rate * x) ** 2 / rate
    return torch.where(x < 1, x + wave, 0.0) + wave * (x > 0)


@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [
        (torch.float64, [(5, 3), (3,)]),
        full(torch.float64, [(2, 1, 3), (4, 1)]),
        full(torch.float32, [(7,), ()]),
        full(torch.bfloat16, [(4, 8), (4, 8)]),
        full(torch.float32, [(0, 3), (3,)]),
    ],
    ids=str,
)
def test_elementwise_gradients(place, dtype, shapes):
    check_gradients(waves, plain_waves, *random_tensors(place, dtype, *shapes))


@pytest.mark.full
def test_an_unused_result_or_an_untaken_branch_leaves_no_nan(place):
    roots = nt.elementwise(nbkern.elementwise(lambda x: (math.sqrt(max(x, 0.0)), math.sqrt(x))))
    x = torch.tensor([-1.0, 4.0], device=place, requires_grad=True)
    roots(x)[0].sum().backward()
    assert x.grad.tolist() == [0, 0.25]


def packed_calls(place):
    x, rate = random_tensors(place, torch.float64, (5, 3), (3,))
    a, b, shift, gain, skip, _, mean, scale = layer_operands(place)
    return {
        "fused_matmul": (
            [a, b, mean, scale, shift, gain, skip],
            [0.3],
            "tttt-tttn",
            centred.key,
            gated.key,
            None,
            False,
        ),
        "elementwise": ([x, rate], [True, 2], "ttnn", snake._marked.key, "None torch.float32 torch.bool"),
    }


@pytest.mark.full
@pytest.mark.parametrize("name", ["fused_matmul", "elementwise"])
def test_opcheck(place, name):
    tensors, numbers, kinds, *settings = call = packed_calls(place)[name]
    forward, backward = (getattr(torch.ops.nbkern, it).default for it in (name, f"{name}_backward"))
    assert set(torch.library.opcheck(forward, call).values()) == {"SUCCESS"}
    grads = [it for it in forward(*call) if it.requires_grad]
    more = "t" * len(grads) + "-" * (name == "elementwise")
    call = [it.detach() for it in (*tensors, *grads)], numbers, kinds + more, len(kinds), [0, 1], *settings
    outcomes = torch.library.opcheck(backward, call, test_utils=("test_schema", "test_faketensor"))
    assert set(outcomes.values()) == {"SUCCESS"}


def model(*operands):
    return waves(layer(*operands), operands[2])


def results_of(function, operands):
    result = function(*operands)
    return [result.detach(), *torch.autograd.grad(result.sum(), operands)]


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "aot_eager"},
        full({"backend": "aot_eager", "dynamic": True}),
        full({"options": {"compile_threads": 1}}),
    ],
    ids=["static", "dynamic", "inductor"],
)
def test_a_whole_graph_compiles(place, compile_afresh, settings):
    got, expected = (results_of(it, layer_operands(place)) for it in (compile_afresh(model, **settings), model))
    for pair in zip(got, expected, strict=True):
        assert_near(*pair, torch.float64)


@pytest.mark.full
def test_a_compiled_graph_tells_functions_and_numbers_apart(place, compile_afresh):
    def times(factor):
        return nt.elementwise(lambda x, y: x * factor + (y if isinstance(y, float) else -y))

    compiled = compile_afresh(lambda function, x, y: function(x, y), backend="aot_eager")
    x = torch.ones(1, device=place, requires_grad=True)
    results = [compiled(times(factor), x, y) for factor, y in ((2, 0.5), (3, 0.5), (3, 0.25), (3, 1), (3, 2))]
    gc.collect()
    assert [it.item() for it in results] == [2.5, 3.5, 3.25, 2, 1]
    assert [torch.autograd.grad(it, x)[0].item() for it in results] == [2, 3, 3, 3, 3]


@pytest.mark.full
def test_torch_func(place):
    def for_each_sample(function):
        return torch.func.vmap(torch.func.grad(lambda *x: function(*x).sum(), (0, 1)), (0, None))

    x, rate = random_tensors(place, torch.float64, (2, 5, 3), (3,))
    got, expected = (for_each_sample(it)(x.detach(), rate.detach()) for it in (waves, plain_waves))
    for pair in zip(got, expected, strict=True):
        assert_near(*pair, torch.float64)
    check_gradients(torch.func.vmap(waves, (0, None)), plain_waves, x, rate)


GAIN = 2.0


def test_gradients_are_right_or_refused(place, monkeypatch):
    @nt.elementwise
    def scaled(x, y):
        return GAIN * x * math.lgamma(y)

    x, y = (torch.full((1,), 3.0, device=place, requires_grad=True) for _ in range(2))
    with pytest.raises(nbkern.Error, match=r"(?s)in scaled: return GAIN .*lgamma cannot be differentiated"):
        scaled(x, y).backward()
    (slope,) = torch.autograd.grad(scaled(x, y.detach()), x, create_graph=True)
    assert slope.item() == pytest.approx(2 * math.log(2))
    with pytest.raises(nt.UnsupportedError, match="second derivatives of a marked function"):
        slope.backward()
    result = copy.deepcopy(scaled)(x, y.detach())
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    with pytest.raises(nt.UnsupportedError, match="scaled reads has changed since the forward pass"):
        result.backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(nt.UnsupportedError, match="y has a tangent"):
        scaled(x, torch.autograd.forward_ad.make_dual(y, y))


def test_mistaken_calls(place):
    a, b, shift, gain, skip, *_ = layer_operands(place)
    for call, error, words in [
        (lambda: snake(a), TypeError, r"takes \(x, rate, mask, power\)"),
        (lambda: snake(a, 1.0, True, 2), TypeError, "4 by position"),
        (lambda: snake(a, 1.0, out=a), TypeError, "by position, out"),
        (lambda: snake(1.0, 2.0), TypeError, "No operand of snake is a tensor"),
        (lambda: snake(a, [1.0]), TypeError, "rate is a list"),
        (lambda: snake(a, 1.0, dtype=(None,)), TypeError, "for each result"),
        (lambda: snake(a, b), ValueError, "do not broadcast"),
        (lambda: nt.matmul(a, b, epilogue=centred), TypeError, "marked with @nbkern.epilogue"),
        (lambda: nt.matmul(a, b, epilogue=gated(shift=gain, gain=gain, skip=skip)), ValueError, "operand shift has"),
        (lambda: nt.matmul(a, b, epilogue=gated(shift=shift, gain=[1], skip=skip)), TypeError, "gain is a list"),
    ]:
        with pytest.raises(error, match=words):
            call()
