import functools

import pytest
from support.pytorch import assert_near, check_gradients, random_tensors, torch

import nbkern
import nbkern.torch as nt
from nbkern.runtime.options import current_options

F = torch.nn.functional
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
EACH_ACTIVATION = [it if it in (None, "relu") else pytest.param(it, marks=pytest.mark.full) for it in ACTIVATIONS]


def layers(activation, **keywords):
    """nbkern's and PyTorch's."""
    return (
        lambda x, w, bias=None, skip=None: nt.linear(x, w, bias, activation=activation, residual=skip, **keywords),
        lambda x, w, bias=None, skip=0: ACTIVATIONS[activation](F.linear(x, w, bias)) + skip,
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 2)),
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 2)),
        ((3, 4), (2, 4, 2)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((1, 1, 1), (2, 1, 3)),
        ((0, 3, 4), (4, 2)),
        ((3, 0), (0, 2)),
    ],
    ids=str,
)
def test_matmul_has_gradients_for_vectors_and_broadcast_batches(place, paths, shapes):
    check_gradients(nt.matmul, torch.matmul, *random_tensors(place, torch.float64, *shapes))
    assert paths == {"matmul": {"portable"}}


def test_matmul_passes_gradcheck_twice_over(place):
    operands = random_tensors(place, torch.float64, (2, 2, 3), (3, 2))
    assert torch.autograd.gradcheck(nt.matmul, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(nt.matmul, operands, fast_mode=True)


def test_the_gradient_of_a_sum_has_no_strides_and_a_frozen_operand_gets_none(place):
    a, b = random_tensors(place, torch.float64, (3, 4), (4, 2))
    nt.matmul(a, b.requires_grad_(False)).sum().backward()
    assert_near(a.grad, b.sum(1).expand(3, 4), torch.float64)
    assert b.grad is None


@pytest.mark.full
@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.complex128, torch.complex128, torch.complex128),
        (torch.float64, torch.complex128, torch.complex128),
    ],
    ids=str,
)
def test_matmul_of_mixed_and_complex_types(place, left, right, result):
    (a,), (b,) = random_tensors(place, left, (2, 3, 4)), random_tensors(place, right, (4, 2), seed=2)
    product = check_gradients(nt.matmul, lambda a, b: a.to(b.dtype) @ b, a, b, precision=left)
    assert product.dtype == result


@pytest.mark.parametrize("activation", EACH_ACTIVATION)
def test_linear_has_gradients_for_all_four_operands(place, paths, activation):
    operands = random_tensors(place, torch.float64, (2, 3, 4), (5, 4), (5,), (3, 5))
    check_gradients(*layers(activation), *operands)
    assert set(paths) == {"linear", "linear_gradients", *["matmul"] * bool(activation)}
    assert torch.autograd.gradcheck(layers(activation)[0], operands, fast_mode=True)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2), (1, 2)], ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
def test_linear_makes_only_the_gradients_that_are_wanted(place, paths, wanted, create_graph):
    operands = [x.detach() for x in random_tensors(place, torch.float64, (3, 4), (5, 4), (5,))]
    leaves = [operands[at].requires_grad_() for at in wanted]
    got, expected = (torch.autograd.grad(f(*operands).sum(), leaves, create_graph=create_graph) for f in layers(None))
    for pair in zip(got, expected, strict=True):
        assert_near(*pair, torch.float64)
    separately = {"matmul"} if wanted != (2,) else set()  # the bias's is a sum
    assert set(paths) == {"linear"} | (separately if create_graph else {"linear_gradients"})


def test_linear_has_second_derivatives(place):
    operands = random_tensors(place, torch.float64, (3, 4), (5, 4), (5,))
    assert torch.autograd.gradgradcheck(nt.linear, operands, fast_mode=True)


@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 1, 3, 4)], ids=str)
def test_linear_of_a_vector_and_of_no_rows(place, shape):
    check_gradients(*layers(None), *random_tensors(place, torch.float64, shape, (5, 4)))


@pytest.mark.full
@pytest.mark.parametrize("activation", list(ACTIVATIONS)[1:])
def test_slopes_are_right_far_from_zero_in_float32(place, activation):
    sizes = torch.tensor([1e-3, 0.5, 3, 9, 29, 31, 200, 1e15, 1e30])
    x = torch.cat([sizes, -sizes])[:, None].to(place).requires_grad_()
    nt.linear(x, torch.ones(1, 1, device=place), activation=activation).sum().backward()
    exact = x.detach().cpu().double().requires_grad_()
    ACTIVATIONS[activation](exact).sum().backward()
    assert_near(x.grad, exact.grad, torch.float32)


@pytest.mark.full
def test_a_float32_layer_trains_on_the_tensor_cores_under_autocast(place, paths):
    x, weight, bias = random_tensors(place, torch.float32, (2, 40, 64), (72, 64), (72,))
    weight = (weight.detach() / 8).requires_grad_()
    with torch.autocast(place, torch.bfloat16):
        result = check_gradients(*layers("silu"), x, weight, bias)
    assert result.dtype == torch.bfloat16
    assert paths == {"linear": {"sm90"}, "matmul": {"sm90"}, "linear_gradients": {"sm90"}}


def test_autocast_chooses_the_dtype_and_spares_float64(place):
    def result_under_autocast(function, given, **keywords):
        with torch.autocast(place, torch.float16), torch._subclasses.FakeTensorMode():
            return function(*(torch.empty(4, 4, dtype=given, device=place) for _ in range(2)), **keywords).dtype

    for function in (nt.matmul, nt.linear):
        assert result_under_autocast(function, torch.float32) == torch.float16
        assert result_under_autocast(function, torch.bfloat16) == torch.float16
        assert result_under_autocast(function, torch.float64) == torch.float64
        assert result_under_autocast(function, torch.float32, dtype=torch.float32) == torch.float32


def test_the_backward_pass_keeps_the_forward_passes_options(place, monkeypatch):
    a, b = random_tensors(place, torch.float64, (3, 4), (4, 2))
    with nbkern.options(arch="portable"):
        product = nt.matmul(a, b)
    seen, matmul = [], nbkern.matmul
    monkeypatch.setattr(nbkern, "matmul", lambda *x, **y: seen.append(current_options().arch) or matmul(*x, **y))
    product.sum().backward()
    assert seen == ["portable", "portable"]


def test_what_the_products_refuse(place):
    x, weight, bias, skip = random_tensors(place, torch.float64, (2, 3, 4), (5, 4), (5,), (3, 5))
    with pytest.raises(ValueError, match=r"a has shape \(2, 3, 4\) and b \(5, 4\)"):
        nt.matmul(x, weight)
    with pytest.raises(TypeError, match="b is a list"):
        nt.matmul(x, [1.0] * 4)
    with pytest.raises(ValueError, match=r"bias has shape \(3, 5\)"):
        nt.linear(x, weight, skip)
    with pytest.raises(ValueError, match="activation is 'swish'"):
        nt.linear(x, weight, activation="swish")
    with pytest.raises(ValueError, match="activation is <"):
        nt.linear(x, weight, activation=torch.relu)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(nt.UnsupportedError, match="forward-mode"):
        nt.linear(torch.autograd.forward_ad.make_dual(x, x), weight)
    result = nt.linear(x, weight, bias, activation="relu", residual=skip)
    (grad,) = torch.autograd.grad(result, x, torch.ones_like(result), create_graph=True)
    with pytest.raises(nt.UnsupportedError, match="second derivatives of linear"):
        grad.sum().backward()


@pytest.mark.parametrize(
    ("precision", "tf32", "is_rounded"),
    [("highest", None, False), ("high", None, True), ("medium", False, False), ("highest", True, True)],
)
def test_tf32_follows_pytorch_unless_it_is_given(place, request, precision, tf32, is_rounded):
    request.addfinalizer(functools.partial(torch.set_float32_matmul_precision, "highest"))
    torch.set_float32_matmul_precision(precision)
    values = torch.full((32, 32), 1 + 2**-12, device=place)  # which TF32 rounds to 1
    for function in (nt.matmul, nt.linear):
        x, identity = (it.requires_grad_() for it in (values.clone(), torch.eye(32, device=place)))
        out = function(x, identity, **{} if tf32 is None else {"tf32": tf32})
        out.backward(values)
        for got in (out, x.grad):
            assert torch.equal(got, torch.ones_like(values) if is_rounded else values)
