"""The gradients of `grouped_matmul` and `mixture_of_experts`."""

import functools

import pytest
from support.checking import PATHS, kernels_of
from support.marks import full
from support.pytorch import assert_near, check_gradients, random_tensors, torch

import nbkern
import nbkern.torch as nt
from nbkern.ops.experts.training import experts_backward, experts_forward

F = torch.nn.functional
SIZES, ROWS = [3, 0, 70, 1], 76
ACTIVATIONS = {"silu": F.silu, "relu": F.relu, "gelu": F.gelu, None: lambda x: x}


def routes_for(sources, place):
    generator = torch.Generator().manual_seed(0)
    gather, scatter = torch.randint(sources, (ROWS,), generator=generator), torch.randperm(ROWS, generator=generator)
    return {"gather": gather.to(place), "scatter": scatter.to(place)}


def plain_grouped(a, b, bias=None, gather=None, scatter=None):
    groups = torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES))
    gather, scatter = (torch.arange(ROWS) if it is None else it.cpu() for it in (gather, scatter))
    rows = (a[gather[: len(groups)], None] @ b[groups]).squeeze(1)
    rows = rows if bias is None else rows + bias.expand(len(SIZES), -1)[groups]
    return rows.new_zeros(ROWS, b.shape[2]).index_put((scatter[: len(groups)],), rows)


def grouped(a, b, bias=None, **keywords):
    return nt.grouped_matmul(a, b, torch.tensor(SIZES, device=a.device), bias=bias, **keywords)


@pytest.mark.parametrize(
    ("path", "dtype", "is_routed", "bias"),
    [
        *(full(path, torch.bfloat16, routed, (24,)) for path in PATHS for routed in (False, True)),
        full("portable", torch.float64, True, (4, 24)),
    ],
    ids=str,
)
def test_grouped_gradients(place, path, dtype, is_routed, bias):
    routes = routes_for(9, place) if is_routed else {}
    operands = random_tensors(place, dtype, (9 if is_routed else ROWS, 16), (4, 16, 24), bias)
    with nbkern.options(arch=path):
        check_gradients(functools.partial(grouped, **routes), functools.partial(plain_grouped, **routes), *operands)


@pytest.mark.full
def test_the_gradient_of_transposed_matrices_lies_as_they_do(place):
    a, weight = random_tensors(place, torch.float64, (ROWS, 16), (4, 24, 16))
    check_gradients(lambda a, w: grouped(a, w.mT), lambda a, w: plain_grouped(a, w.mT), a, weight)
    assert torch.autograd.grad(grouped(a, weight.mT).sum(), weight)[0].is_contiguous()


@pytest.mark.full
def test_grouped_matmul_passes_gradcheck_twice_over(place):
    function = functools.partial(nt.grouped_matmul, group_sizes=[2, 0, 1], gather=[1, 1, 0, 2], scatter=[3, 0, 1, 2])
    operands = random_tensors(place, torch.float64, (3, 2), (3, 2, 3))
    assert torch.autograd.gradcheck(function, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


@pytest.mark.gpu
def test_bad_indices_on_the_device_give_no_gradient(place):
    a, b = random_tensors(place, torch.float64, (2, 3), (1, 3, 4))
    sizes, gather, scatter = (torch.tensor(it, device=place) for it in ([9], [-1, 1, 2, 0], [0, 1, 2, 7]))
    got = torch.autograd.grad(nt.grouped_matmul(a, b, sizes, gather=gather, scatter=scatter).sum(), (a, b))
    for pair in zip(got, torch.autograd.grad((a[1] @ b).sum(), (a, b)), strict=True):
        assert_near(*pair, torch.float64)


def layer(place, dtype, tokens=(2, 21), k=2, count=4, widths=(16, 24, 8)):
    """The picks, and x, the shares and the three weights. No token picks the second expert."""
    inputs, hidden, outputs = widths
    experts = torch.randint(count, (*tokens, k), generator=torch.Generator().manual_seed(0))
    shapes = (*tokens, inputs), (*tokens, k), *[(count, hidden, inputs)] * 2, (count, outputs, hidden)
    return experts.masked_fill(experts == 1, 0).to(place), random_tensors(place, dtype, *shapes)


def plain_experts(experts, x, shares, gate, up, down, activation="silu"):
    gate, up, down = (it[experts.cpu()] for it in (gate, up, down))
    x = x[..., None, :, None]
    return ((down @ (ACTIVATIONS[activation](gate @ x) * (up @ x))).squeeze(-1) * shares[..., None]).sum(-2)


def mixed(experts, x, shares, *weights, **keywords):
    return nt.mixture_of_experts(x, experts, shares, *weights, **keywords)


def check_experts(experts, operands, **keywords):
    both = (functools.partial(it, experts, **keywords) for it in (mixed, plain_experts))
    return check_gradients(*both, *operands)


@pytest.mark.parametrize("path", [it if it == "sm90" else full(it) for it in PATHS])
def test_experts_gradients(place, device, path):
    experts, (x, *others) = layer(place, torch.bfloat16)
    with nbkern.options(arch=path):
        check_experts(experts, [x, *others])
        arrays = [it.detach() for it in (x, experts, *others)]
        result, *kept = experts_forward(*arrays)
        report = nbkern.explain(experts_backward, result, *kept, *arrays)
    assert (report.device, report.path) == (device, path)
    assert kernels_of(report).count(f"gemm_{path}") == 6


@pytest.mark.full
@pytest.mark.parametrize("activation", ["relu", "gelu", None])
def test_other_activations(place, activation):
    check_experts(*layer(place, torch.float64), activation=activation)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_odd_widths(place, dtype):
    check_experts(*layer(place, dtype, (), 3, 3, (5, 7, 3)))


@pytest.mark.full
def test_float16_holds_what_fits_in_the_end(place):
    """The hidden values are far beyond its range."""
    experts, (x, shares, gate, up, down) = layer(place, torch.float16)
    scaled = (it.detach() * factor for it, factor in ((x, 100), (shares, 1e-3), (gate, 1), (up, 1), (down, 1e-3)))
    check_experts(experts, [it.requires_grad_() for it in scaled])


@pytest.mark.full
@pytest.mark.parametrize("is_transposed", [False, True])
def test_joined_weights_get_one_gradient_that_lies_as_they_do(place, is_transposed):
    experts, (x, shares, gate, up, down) = layer(place, torch.bfloat16)
    turn = (lambda it: it.mT) if is_transposed else (lambda it: it)
    weights = [turn(it).detach().contiguous().requires_grad_() for it in (torch.cat((gate, up), 1), down)]

    def ours(x, shares, pair, down):
        return mixed(experts, x, shares, turn(pair), None, turn(down))

    def plain(x, shares, pair, down):
        return plain_experts(experts, x, shares, *turn(pair).chunk(2, 1), turn(down))

    check_gradients(ours, plain, x, shares, *weights)
    assert all(it.is_contiguous() for it in torch.autograd.grad(ours(x, shares, *weights).sum(), weights))


@pytest.mark.full
@pytest.mark.parametrize("trained", range(5))
def test_one_gradient_alone(place, trained):
    experts, operands = layer(place, torch.float64)

    def with_rest(function, it):
        return function(experts, *(it if at == trained else own.detach().to(it) for at, own in enumerate(operands)))

    check_gradients(functools.partial(with_rest, mixed), functools.partial(with_rest, plain_experts), operands[trained])


@pytest.mark.full
@pytest.mark.parametrize("sizes", [{"tokens": (0,)}, {"k": 0}, {"widths": (4, 0, 4)}, {"widths": (4, 4, 0)}], ids=str)
def test_empty_axes(place, sizes):
    check_experts(*layer(place, torch.float64, **sizes))


@pytest.mark.full
def test_experts_pass_gradcheck(place):
    experts, operands = layer(place, torch.float64, (3,), widths=(3, 2, 2))
    assert torch.autograd.gradcheck(functools.partial(mixed, experts), operands, fast_mode=True)


@pytest.mark.full
def test_autocast(place):
    (experts, operands), gather = layer(place, torch.float32), torch.arange(ROWS) % 42

    def ours(*operands):
        with torch.autocast(place, torch.bfloat16):
            return grouped(mixed(experts, *operands).flatten(0, 1), operands[4], gather=gather)

    def plain(*operands):
        return plain_grouped(plain_experts(experts, *operands).flatten(0, 1), operands[4], gather=gather)

    assert check_gradients(ours, plain, *operands).dtype == torch.bfloat16


@pytest.mark.full
def test_opcheck(place):
    ops, (experts, (x, shares, gate, up, down)) = torch.ops.nbkern, layer(place, torch.float64)
    a, b, bias, other = random_tensors(place, torch.float64, (9, 16), (4, 16, 24), (24,), (ROWS, 8))
    counts, settings = (torch.tensor(SIZES, device=place), *routes_for(9, place).values()), ("silu", None, None)
    pair = torch.cat((gate, up), 1).detach().mT.contiguous().mT.requires_grad_()
    for operation, arguments in (
        (ops.grouped_matmul, (a, b, *counts, bias, None, None)),
        (ops.grouped_outer, (a, other, *counts, torch.float64, None)),
        (ops.mixture_of_experts, (x, experts, shares, gate, up, down, *settings)),
        (ops.experts_forward, (x, experts, shares, pair, None, down, *settings)),
    ):
        assert set(torch.library.opcheck(operation.default, arguments).values()) == {"SUCCESS"}
    joined = *(it.detach() for it in (x, experts, shares, pair)), None, down.detach(), *settings
    arguments = *ops.experts_forward(*joined), [True, True, True, False, True], *joined
    outcomes = torch.library.opcheck(
        ops.experts_backward.default, arguments, test_utils=("test_schema", "test_faketensor")
    )
    assert set(outcomes.values()) == {"SUCCESS"}


def both_products(experts, sizes, gather, x, shares, gate, up, down):
    return nt.grouped_matmul(mixed(experts, x, shares, gate, up, down), down, sizes, gather=gather)


def both_plainly(experts, sizes, gather, x, shares, gate, up, down):
    return plain_grouped(plain_experts(experts, x, shares, gate, up, down), down, gather=gather)


@pytest.mark.full
def test_a_whole_graph_compiles_for_any_number_of_tokens(place):
    torch.compiler.reset()
    compiled = torch.compile(both_products, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((11, "default"), (70, "fail_on_recompile")):
        experts, operands = layer(place, torch.float64, (tokens,))
        counts = experts, torch.tensor(SIZES, device=place), routes_for(9, place)["gather"]
        with torch.compiler.set_stance(stance):
            check_gradients(*(functools.partial(it, *counts) for it in (compiled, both_plainly)), *operands)


@pytest.mark.full
def test_a_transform_that_hides_the_need_for_gradients(place):
    experts, (x, shares, *weights) = layer(place, torch.float64)
    experts, shares, *weights = (it.detach() for it in (experts[0], shares[0], *weights))
    got = torch.func.grad(lambda x: torch.vmap(lambda it: mixed(experts, it, shares, *weights))(x).sum())(x)
    expected = plain_experts(experts, x.cpu(), *(it.cpu() for it in (shares, *weights)))
    assert_near(got, torch.autograd.grad(expected.sum(), x)[0], torch.float64)


@pytest.mark.gpu
def test_both_passes_replay_in_a_cuda_graph_with_new_picks(place):
    (experts, operands), side, graph = layer(place, torch.bfloat16, (11,)), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    counts = experts, torch.tensor(SIZES, device=place), routes_for(9, place)["gather"]

    def gradients():
        return torch.autograd.grad(both_products(*counts, *operands).sum(), operands)

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradients()
    with torch.cuda.graph(graph, stream=side):
        captured = gradients()
    experts.copy_(3 - experts)
    graph.replay()
    for got, expected in zip(captured, gradients(), strict=True):
        assert torch.equal(got, expected)


def test_refusals(place):
    experts, (x, shares, gate, up, down) = layer(place, torch.bfloat16)
    with pytest.raises(ValueError, match=r"\(experts, 2 \* hidden, inputs\)"):
        mixed(experts, x, shares, gate[:, 1:], None, down)
    with pytest.raises(ValueError, match=r"it must be \(4, outputs, 24\)"):
        mixed(experts, x, shares, gate, up, down.mT)


@pytest.mark.full
def test_second_derivatives_are_refused(place):
    experts, (x, *others) = layer(place, torch.bfloat16)
    (grad,) = torch.autograd.grad(mixed(experts, x, *others).sum(), x, create_graph=True)
    with pytest.raises(nt.UnsupportedError, match="second derivatives of a mixture of experts"):
        grad.sum().backward()
