"""swap_layers on plain modules. The reference is a copy of the model that was not swapped."""

import copy
import pickle

import pytest
from support.pytorch import assert_near, assert_same_gradients, nbkern_nodes, random_tensors, torch

import nbkern
import nbkern.torch as nt
from nbkern.torch.swapping.logits import deferred_logits

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("small_calls", "quick_kernels")


@pytest.fixture
def quick_kernels():
    with nbkern.options(arch="portable"):
        yield


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return self.base(x) + x[..., :1]


def pair(place, *layers):
    torch.manual_seed(0)
    model = nn.Sequential(*layers or (nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8), nn.LayerNorm(8))).to(place)
    reference = copy.deepcopy(model)
    return model, reference, nt.swap_layers(model)


def check_step(model, reference, shape=(5, 8), precision=torch.float32):
    (x,) = random_tensors(next(model.parameters()).device, torch.float32, shape)
    got, meant = model(x), reference(x)
    assert got.dtype == meant.dtype
    assert_near(got, meant, precision)
    used, (grad,) = nbkern_nodes(got), random_tensors(got.device, got.dtype, got.shape, seed=1)
    torch.autograd.backward([got, meant], [grad.detach()] * 2)
    assert_same_gradients(model, reference, precision)
    return used


def test_a_sequence_of_layers(place):
    model, reference, report = pair(place)
    assert [(it.name, it.what) for it in report.swapped] == [
        ("", "MLP"),
        ("0", "linear"),
        ("2", "linear"),
        ("3", "norm"),
    ]
    assert check_step(model, reference) == {"hidden", "after_hidden", "norm"}
    assert repr(model) == repr(reference)
    assert list(model.state_dict()) == list(reference.state_dict())
    assert nt.swap_layers(model) == report


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[1].register_forward_hook(lambda _, __, result: result + 1),
        lambda model: model.__setitem__(1, nn.Tanh()),
        lambda model: model.__setitem__(0, LowRank(model[0])),
        lambda model: model.append(nn.Tanh()),
    ],
    ids=["a hook", "another activation", "an adapter", "a further layer"],
)
def test_a_change_after_the_swap_keeps_its_meaning(place, change):
    model, reference, _ = pair(place)
    change(model)
    change(reference)
    assert check_step(model, reference) == {"linear", "norm"}


def test_a_layer_that_stood_in_two_places_is_replaced_in_one(place):
    model, reference, _ = pair(place, nn.Linear(8, 16), shared := nn.ReLU(), nn.Linear(16, 8), shared)
    assert "hidden" in check_step(model, reference)
    model[3] = reference[3] = nn.Tanh()
    assert check_step(model, reference) == {"linear"}


@pytest.mark.parametrize("swaps_first", [False, True])
def test_a_parametrization_runs_once_a_call_and_can_be_removed(place, swaps_first):
    layer, runs = nn.Conv1d(2, 2, 1).to(place), []
    if swaps_first:
        nt.swap_layers(layer)
    nn.utils.parametrize.register_parametrization(layer, "weight", change := nn.Tanh())
    assert not nt.swap_layers(layer).swapped
    change.register_forward_hook(lambda *_: runs.append(1))
    before = layer(x := torch.ones(2, 3, device=place))
    assert len(runs) == 1
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert_near(layer(x), before, torch.float32)


def test_what_is_left_has_a_reason(place):
    layers = Doubled(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Conv1d(5, 5, 1, groups=5), nn.LayerNorm((5, 8))
    model, reference, report = pair(place, *layers)
    assert [it.name for it in report.left] == ["0", "3", "4"]
    assert "1 Doubled, such as 0: it is a subclass with code of its own" in str(report)
    assert check_step(model, reference) == {"linear"}
    with pytest.raises(TypeError, match="model is a list"):
        nt.swap_layers([model])


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=["copy", "pickle"]
)
def test_a_copy_stays_swapped(place, duplicate):
    model, reference, _ = pair(place)
    assert "hidden" in check_step(duplicate(model), reference)


@pytest.mark.full
def test_under_autocast(place):
    model, reference, _ = pair(place, nn.Conv1d(4, 6, 3, padding=1), nn.Linear(8, 8), nn.LayerNorm(8))
    with torch.autocast(place, torch.bfloat16):
        assert len(check_step(model, reference, (2, 4, 8), torch.bfloat16)) == 2


@pytest.mark.full
def test_in_fp8(place):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(place)
    reference = copy.deepcopy(model)
    assert [it.what for it in nt.swap_layers(model, fp8=True).left] == ["MLP"]
    (x,) = random_tensors(place, torch.float32, (5, 16))
    got = model(x)
    assert nbkern_nodes(got) == {"fp8_linear"}
    assert_near(got, reference(x), torch.float8_e4m3fn, 1)
    assert {it.reason for it in nt.swap_layers(model).left} == {"was swapped otherwise before"}


@pytest.mark.full
def test_compiled(place):
    model, reference, _ = pair(place)
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    check_step(compiled, torch.compile(reference, backend="eager"))
    assert "nbkern.after_hidden" in graphs[0]


class Twice(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: 2 * x)


def written_to(logits):
    earlier = logits.double()
    logits.view(-1, 6)[0] = 0
    return (logits + earlier).square().sum()


def loss_of(logits, **keywords):
    return F.cross_entropy(logits.float().view(-1, 6), torch.arange(4, device=logits.device), **keywords)


@pytest.mark.parametrize(
    ("use", "is_fused"),
    [
        (loss_of, True),
        pytest.param(lambda it: loss_of(torch.tanh(it / 2.0) * 2.0, reduction="sum"), True, marks=pytest.mark.full),
        (lambda it: loss_of(it / 2), False),
        (lambda it: loss_of(it, weight=torch.arange(6.0, device=it.device)), False),
        (lambda it: loss_of(it.mT.reshape(4, 6)), False),
        (lambda it: loss_of(Twice.apply(it.float())), False),
        (written_to, False),
    ],
    ids=["the loss", "a cap", "a temperature", "weighted classes", "transposed", "a Function", "written to"],
)
def test_deferred_logits_act_as_plain_ones(place, use, is_fused):
    operands = random_tensors(place, torch.float32, (2, 2, 8), (6, 8), (6,))
    got, meant = use(deferred_logits(*operands)), use(F.linear(*operands))
    assert ("linear_cross_entropy" in nbkern_nodes(got)) == is_fused
    for pair in zip(
        (got, *torch.autograd.grad(got, operands)), (meant, *torch.autograd.grad(meant, operands)), strict=True
    ):
        assert_near(*pair, torch.float32)


def test_logits_that_are_read_after_a_step_are_those_of_before(place):
    x, weight = random_tensors(place, torch.float32, (4, 8), (6, 8))
    logits, meant = deferred_logits(x, weight, None), F.linear(x, weight)
    assert (logits.shape, logits.dtype, logits.requires_grad) == ((4, 6), torch.float32, True)
    weight.data.zero_()
    with torch.no_grad():
        assert_near(torch.tensor(logits.tolist()), meant, torch.float32)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_passes_its_own_check(place):
    model, reference, _ = pair(place)
    (x,) = random_tensors(place, torch.float32, (5, 8))
    assert_near(torch.jit.trace(model, x)(x), reference(x).double(), torch.float32)
