"""The operations under opcheck, `torch.compile` and CUDA graphs."""

import pytest
from support.pytorch import LEVELS, assert_near, check_gradients, deformable_operands, random_tensors, torch

import nbkern
import nbkern.torch as nt

WITHOUT_AUTOGRAD = ("test_schema", "test_faketensor")
CAUSAL = (True, "bottom_right", None, 3, None, None)


def forward_calls(place):
    def doubles(*shapes):
        return random_tensors(place, torch.float64, *shapes)

    def halves(*shapes):
        return random_tensors(place, torch.bfloat16, *shapes)

    offsets = torch.tensor([0, 3, 7], dtype=torch.int32, device=place)
    by_position = halves((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 16))
    by_head = [x.detach().transpose(1, 2).requires_grad_() for x in by_position]
    packed, seed = halves((7, 4, 8), (7, 2, 8), (7, 2, 16)), torch.tensor(5, device=place)
    return {
        "matmul": (*doubles((2, 1, 3, 4), (3, 4, 2)), None, False),
        "matmul of vectors": (*doubles((4,), (4,)), None, False),
        "linear": (*doubles((2, 3, 4), (5, 4), (5,), (3, 5)), "relu", None, False),
        "attention": (*by_head, *[None] * 6, *CAUSAL, 0.0, "bhsd"),
        "attention by position": (*by_position, *[None] * 6, *CAUSAL, 0.0, "bshd"),
        "attention of matrices": (*halves((5, 8), (7, 8), (7, 16)), *[None] * 6, *CAUSAL, 0.0, "bhsd"),
        "attention of sequences": (*packed, *[None] * 4, offsets, offsets, *CAUSAL, 0.0, "bshd"),
        "attention that trains all": (*by_head, *halves((5, 7), (4,)), seed, *[None] * 3, *CAUSAL, 0.3, "bhsd"),
        "deformable_attention": (*deformable_operands(place), None, [3, 4, 2, 2], "auto", None),
    }


@pytest.mark.parametrize(
    "name",
    [
        "matmul",
        "linear",
        "attention",
        "deformable_attention",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in (
                "matmul of vectors",
                "attention by position",
                "attention of matrices",
                "attention of sequences",
                "attention that trains all",
            )
        ),
    ],
)
def test_opcheck(place, name):
    outcomes = torch.library.opcheck(getattr(torch.ops.nbkern, name.split()[0]).default, forward_calls(place)[name])
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.full
def test_opcheck_of_the_backward_operations(place):
    ops = torch.ops.nbkern
    calls = {
        name: [x.detach() if isinstance(x, torch.Tensor) else x for x in call]
        for name, call in forward_calls(place).items()
    }
    linear, attention, deformable = calls["linear"], calls["attention"], calls["deformable_attention"]
    (out, lse), biased = ops.attention(*attention), calls["attention that trains all"]
    for operation, arguments in (
        (ops.activation_backward, (ops.linear(*linear), *linear[:3], "relu", False)),
        (ops.attention_backward, (out.cos(), *attention[:3], out, lse, *attention[3:], None)),
        (
            ops.attention_bias_backward,
            (out.cos(), *biased[:3], *ops.attention(*biased), *biased[3:], None, True, False),
        ),
        (ops.deformable_attention_backward, (ops.deformable_attention(*deformable), *deformable[:5])),
    ):
        outcomes = torch.library.opcheck(operation.default, arguments, test_utils=WITHOUT_AUTOGRAD)
        assert set(outcomes.values()) == {"SUCCESS"}


def block(x, weight, bias, value, locations, weights):
    """Every operation, with PyTorch's own between them."""
    q = nt.linear(x, weight, bias, activation="relu", residual=x)[:, None].bfloat16()
    mixed = nt.scaled_dot_product_attention(q, -q, q, is_causal=True, scale=0.05)[:, 0].to(x.dtype)
    sampled = nt.MultiScaleDeformableAttnFunction.apply(value, LEVELS, None, locations, weights, 64)
    return nt.matmul(mixed, sampled[..., :8].to(x.dtype).mT)


def block_operands(place, length=5, seed=0):
    return [*random_tensors(place, torch.float64, (1, length, 8), (8, 8), (8,), seed=seed), *deformable_operands(place)]


def results_of(function, operands):
    result = function(*operands)
    return [result.detach(), *torch.autograd.grad(result.square().sum(), operands)]


def assert_same_results(got, expected):
    for pair in zip(got, expected, strict=True):
        assert_near(*pair, torch.bfloat16)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_whole_graph_compiles(place, paths, compile_afresh, dynamic):
    compiled = compile_afresh(block, backend="aot_eager", dynamic=dynamic)
    lengths = (5, 6) if dynamic else (5,)
    for length in lengths:
        with torch.compiler.set_stance("default" if length == lengths[0] else "fail_on_recompile"):
            got = results_of(compiled, block_operands(place, length))
        assert_same_results(got, results_of(block, block_operands(place, length)))
    assert len(paths.keys() - {"linear_gradients"}) == 6  # which only the eager run takes


@pytest.mark.full
def test_inductor_compiles_it(place, compile_afresh):
    compiled = compile_afresh(block, options={"compile_threads": 1})
    assert_same_results(results_of(compiled, block_operands(place)), results_of(block, block_operands(place)))


def test_compiled_code_obeys_determinism(place, compile_afresh, deterministic):
    compiled = compile_afresh(nt.deformable_attention, backend="aot_eager")
    value, *points = deformable_operands(place)
    deterministic(True)
    result = compiled(value, LEVELS, *points)
    with pytest.raises(RuntimeError, match="does not have a deterministic"):
        result.sum().backward()


@pytest.mark.full
def test_autocast_holds_in_compiled_code(place, paths, compile_afresh):
    def causal(q, k, v):
        with torch.autocast(place, torch.bfloat16):
            return nt.attention(q, k, v, is_causal=True)

    operands = random_tensors(place, torch.float32, *[(1, 2, 40, 64)] * 3)
    result = check_gradients(
        compile_afresh(causal, backend="aot_eager"),
        lambda *exact: torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True),
        *operands,
    )
    assert result.dtype == torch.bfloat16
    assert paths == {"attention": {"sm90"}, "attention_backward": {"sm90"}}


def test_explain_sees_through_the_adapter(place, device):
    report = nbkern.explain(nt.attention, *random_tensors(place, torch.bfloat16, *[(1, 2, 5, 8)] * 3))
    assert (report.operation, report.device, report.path) == ("attention", device, "sm90")


def padded_attention(q, k, v):
    keep = (q[:, :1, None, :, 0] > -1).detach()
    return nt.attention(q, k, v, keep, is_causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [block, padded_attention])
def test_both_passes_replay_in_a_cuda_graph(place, function):
    def operands_of(seed):
        if function is block:
            return block_operands(place, seed=seed)
        return random_tensors(place, torch.bfloat16, *[(2, 4, 200, 64)] * 3, seed=seed)

    operands, side, graph = operands_of(0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        results_of(function, operands)
    with torch.cuda.graph(graph, stream=side):
        captured = results_of(function, operands)
    for seed in (1, 2):
        fresh = operands_of(seed)
        with torch.no_grad():
            for operand, values in zip(operands, fresh, strict=True):
                operand.copy_(values)
        graph.replay()
        assert_same_results(captured, results_of(function, fresh))
