import functools

import pytest
from support.checking import kernels_of
from support.marks import full
from support.pytorch import assert_near, check_gradients, random_tensors, torch

import nbkern
import nbkern.torch as nt

F = torch.nn.functional


def plain_loss(x, weight, bias=None, *, targets, softcap=None, **keywords):
    logits = F.linear(x, weight, bias)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.reshape(-1, len(weight)), targets.cpu().long().flatten(), **keywords)
    return loss.view(targets.shape) if loss.ndim else loss


def our_loss(x, weight, bias=None, *, targets, **keywords):
    return nt.linear_cross_entropy(x, weight, targets, bias=bias, **keywords)


def check_loss(operands, targets, **keywords):
    pair = (functools.partial(it, targets=targets, **keywords) for it in (our_loss, plain_loss))
    return check_gradients(*pair, *operands, precision=operands[0].dtype)


def random_targets(place, classes, *shape, ignored=-100):
    targets = torch.randint(classes, shape, generator=torch.Generator().manual_seed(3))
    targets.view(-1)[1::4] = ignored
    return targets.to(place)


@pytest.fixture
def small_panels(monkeypatch):
    monkeypatch.setattr("nbkern.ops.loss.planner._PANEL_BYTES", 0)
    monkeypatch.setattr("nbkern.ops.loss.planner._NARROWEST", 256)


@pytest.mark.parametrize("dtype", [torch.bfloat16, full(torch.float16), full(torch.float32)], ids=str)
def test_in_three_panels(place, small_panels, dtype):
    x, weight = random_tensors(place, dtype, (2, 37, 64), (700, 64))
    targets = random_targets(place, 700, 2, 37)
    loss = check_loss((x, (weight.detach() / 4).requires_grad_()), targets)
    assert loss.dtype == torch.float32
    assert_near(loss, plain_loss(x.cpu().double(), weight.cpu().double() / 4, targets=targets), torch.float32)
    report = nbkern.explain(nt.linear_cross_entropy, x, weight, targets)
    assert report.path == "sm90" or dtype == torch.float32
    assert kernels_of(report)[0] == "label"


@pytest.mark.parametrize(
    "keywords",
    [
        {"reduction": "none", "label_smoothing": 0.1, "softcap": 2.0, "ignore_index": 3},
        full({"reduction": "sum"}),
        full({"label_smoothing": 1}),
    ],
    ids=str,
)
def test_every_keyword(place, small_panels, keywords):
    operands = random_tensors(place, torch.float64, (9, 5), (300, 5), (300,))
    check_loss(operands, random_targets(place, 300, 9, ignored=keywords.get("ignore_index", -100)), **keywords)


@pytest.mark.full
def test_gradcheck_and_opcheck(place):
    operands, targets = random_tensors(place, torch.float64, (4, 3), (5, 3), (5,)), random_targets(place, 5, 4)
    assert torch.autograd.gradcheck(functools.partial(our_loss, targets=targets), operands, fast_mode=True)
    arguments = *operands[:2], targets, operands[2], -100, "mean", 0.0, None, None
    assert set(torch.library.opcheck(torch.ops.nbkern.linear_cross_entropy.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.full
@pytest.mark.parametrize("rows", [0, 4])
def test_the_mean_of_no_targets_is_nan_with_gradients_of_zero(place, rows):
    operands = random_tensors(place, torch.float64, (rows, 3), (5, 3), (5,))
    loss = our_loss(*operands, targets=torch.full((rows,), -100, device=place))
    assert loss.isnan()
    assert not any(it.any() for it in torch.autograd.grad(loss, operands))


@pytest.mark.full
def test_classes_that_a_bias_excludes(place):
    x, weight, bias = random_tensors(place, torch.float64, (4, 3), (5, 3), (5,))
    bias = bias.detach().index_fill(0, torch.tensor([0, 4], device=place), -torch.inf).requires_grad_()
    check_loss((x, weight, bias), torch.tensor([1, 2, 3, 1], dtype=torch.int32, device=place))


@pytest.mark.full
def test_a_small_gradient_does_not_underflow_on_its_way_in_float16(place):
    x, weight = random_tensors(place, torch.float16, (70, 64), (300, 64))
    x, weight = (x.detach() / 1024).requires_grad_(), (weight.detach() * 128).requires_grad_(False)
    targets, exact = random_targets(place, 300, 70), x.detach().cpu().double().requires_grad_()
    (our_loss(x, weight, targets=targets) * 2**-14).backward()
    (plain_loss(exact, weight.cpu().double(), targets=targets) * 2**-14).backward()
    assert_near(x.grad, exact.grad, torch.float16)


@pytest.mark.full
def test_a_target_out_of_range_on_the_device_gives_nan(device):
    from nbkern.ops.loss import cross_entropy

    x, targets = nbkern.zeros((4, 8), "float64"), nbkern.to_device(torch.tensor([4, 1, -1, 2**32 + 1]).numpy())
    losses = nbkern.to_host(cross_entropy(x, x, targets, None, -100, "none", 0.0, None, False)[0])
    assert torch.tensor(losses).isnan().tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"targets": torch.tensor([0, 5])}, ValueError, "Target 1 is 5; it must be from 0 to 4"),
        ({"targets": torch.tensor([0])}, ValueError, r"must be \(..., inputs\) and \(...\)"),
        ({"targets": torch.zeros(2)}, TypeError, "targets has dtype float32"),
        ({"weight": torch.zeros(5, 4)}, ValueError, r"must be \(classes, 3\)"),
        ({"bias": torch.zeros(4)}, ValueError, "bias has shape"),
        ({"reduction": "max"}, ValueError, "reduction is 'max'"),
        ({"label_smoothing": 2.0}, ValueError, "label_smoothing is 2.0"),
        ({"softcap": 0.0}, ValueError, "softcap is 0.0"),
    ],
)
def test_refusals(device, changes, error, message):
    given = {"x": torch.zeros(2, 3), "weight": torch.zeros(5, 3), "targets": torch.tensor([0, 1])}
    with pytest.raises(error, match=message):
        nt.linear_cross_entropy(**given | changes)
