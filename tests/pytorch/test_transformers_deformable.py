"""`swap_deformable_attention` on tiny random models, each judged by a copy that keeps Transformers' own sampling."""

import copy
import pickle
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.deformable_models import WIDTH, build, families, floats_in, transformers
from support.marks import full
from support.pytorch import LEVELS, check_gradients, random_tensors, torch

import nbkern
import nbkern.torch as nt

EXAMPLES = Path(__file__).parents[2] / "examples"
BOTH_PASSES = {"deformable_attention", "deformable_attention_backward"}
# One family for each way of reaching the sampler: as a child, as a global, and as an attribute.
KINDS = ["rt_detr", "rt_detr_v2", "d_fine"]


@pytest.fixture
def samplers(monkeypatch):
    """Counts the calls of nbkern's forward pass, and of PyTorch's `grid_sample`."""
    counts = SimpleNamespace(ours=0, theirs=0)

    def count(owner, name, whose):
        function = getattr(owner, name)

        def counted(*arguments, **keywords):
            vars(counts)[whose] += 1
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    count(nbkern, "deformable_attention", "ours")
    count(torch.nn.functional, "grid_sample", "theirs")

    def used_by(call):
        counts.ours = counts.theirs = 0
        call()
        return counts.ours, counts.theirs

    return used_by


@pytest.fixture(autouse=True)
def plain_pytorch():
    """cuDNN's TF32 would turn a difference in the last bit into a large one. Threads slow tiny models down."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.backends.cudnn.flags(enabled=False):
        yield
    torch.set_num_threads(threads)


def results_and_gradients(model, inputs):
    torch.manual_seed(1)  # for dropout
    results = floats_in(model(**inputs))
    loss = sum(it.nan_to_num(0, 0, 0).clamp(-50, 50).sin().sum() for it in results)
    model.zero_grad()
    loss.backward()
    gradients = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    return results, gradients


@pytest.mark.parametrize("family", [it if it == "mask2former" else full(it) for it in families()])
def test_results_and_gradients_are_as_before(place, samplers, family):
    theirs, inputs = build(family, place)
    ours = copy.deepcopy(theirs)
    layers = [it for it in ours.modules() if hasattr(it, "sampling_offsets")]
    assert nt.swap_deformable_attention(ours) == len(layers) > 0
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    made = []
    assert samplers(lambda: made.append(results_and_gradients(ours, inputs))) == (len(layers), 0)
    assert samplers(lambda: made.append(results_and_gradients(theirs, inputs)))[0] == 0
    (results, gradients), (expected, expected_gradients) = made
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    assert gradients.keys() == expected_gradients.keys()
    assert any(it.any() for name, it in gradients.items() if "sampling_offsets" in name)
    # Some are zero but for this. Behind a GroupNorm of one element, PyTorch's own rounding reaches 1.2e-5.
    noise = 5e-5 * max(it.abs().max() for it in expected_gradients.values())
    for name, right in expected_gradients.items():
        assert (gradients[name] - right).abs().max() <= 1e-3 * right.abs().max() + noise, name


def layer_of(family, place, **changes):
    """One deformable layer, and a function of its queries and its features."""
    config = transformers.AutoConfig.for_model(
        family, backbone_config=transformers.ResNetConfig(), d_model=WIDTH, num_feature_levels=len(LEVELS), **changes
    )
    config.decoder_n_levels, config.decoder_attention_heads = len(LEVELS), 4
    name = type(config).__name__.removesuffix("Config")
    source = sys.modules[getattr(transformers, f"{name}Model").__module__]
    torch.manual_seed(0)
    layer = getattr(source, f"{name}MultiscaleDeformableAttention")(config, *[4, 2] * (family == "rt_detr"))
    return layer.to(place)


def attend(layer, queries, features):
    boxes = torch.tensor([0.4, 0.6, 0.9, 0.7]).to(queries).expand(*queries.shape[:2], 1, 4)
    levels = {"spatial_shapes": torch.tensor(LEVELS, device=queries.device), "spatial_shapes_list": LEVELS}
    return layer(queries, encoder_hidden_states=features, reference_points=boxes, **levels)[0]


def operands(place):
    return random_tensors(place, torch.float32, (2, 3, WIDTH), (2, 16, WIDTH))


def assert_as(reference, layer, place):
    exact = copy.deepcopy(reference).to("cpu", torch.float64)
    check_gradients(lambda *it: attend(layer, *it), lambda *it: attend(exact, *it), *operands(place))


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=["deep", "pickled"])
def test_a_copy_stays_swapped_and_has_its_own_weights(place, samplers, family, copied):
    ours, theirs = layer_of(family, place), layer_of(family, place)
    assert nt.swap_deformable_attention(ours) == nt.swap_deformable_attention(ours) == 1
    twin = copied(ours)
    assert isinstance(twin, type(theirs)) and type(twin).__name__ == type(theirs).__name__
    torch.nn.init.zeros_(ours.sampling_offsets.weight)
    assert_as(theirs, twin, place)
    assert samplers(lambda: attend(twin, *operands(place))) == (1, 0)
    assert samplers(lambda: attend(layer_of(family, place), *operands(place))) == (0, len(LEVELS))


@pytest.mark.full
@pytest.mark.parametrize("family", KINDS)
def test_torch_compile_tells_a_swapped_layer_from_another(place, family):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    ours, theirs = layer_of(family, place), layer_of(family, place)
    nt.swap_deformable_attention(ours)
    torch.compiler.reset()
    for layer in (theirs, ours):
        graphs.clear()
        assert_as(theirs, torch.compile(layer, backend=backend), place)
        code = "".join(graphs)
        assert ("nbkern" in code, "grid_sample" in code) == (layer is ours, layer is theirs)


@pytest.mark.full
@pytest.mark.parametrize("family", KINDS)
def test_under_autocast(place, paths, family):
    ours, theirs = layer_of(family, place), layer_of(family, place)
    nt.swap_deformable_attention(ours)
    with torch.autocast(place, torch.bfloat16):
        result, expected = (attend(layer, *operands(place)).float() for layer in (ours, theirs))
    result.sum().backward()
    assert (result - expected).abs().max() < 0.03 * expected.abs().max()
    assert set(paths) == BOTH_PASSES


@pytest.mark.parametrize("family", KINDS[1:])
def test_discrete_sampling_is_left_alone_or_refused(place, samplers, family):
    bilinear, discrete = layer_of(family, place), layer_of(family, place, decoder_method="discrete")
    before = attend(discrete, *operands(place))
    with pytest.raises(ValueError, match=r"MultiscaleDeformableAttention has \w*method='discrete'"):
        nt.swap_deformable_attention(discrete)
    assert nt.swap_deformable_attention(torch.nn.ModuleList([bilinear, discrete])) == 1
    assert samplers(lambda: torch.testing.assert_close(attend(discrete, *operands(place)), before)) == (0, 0)
    bilinear.method = bilinear.decoder_method = "discrete"
    with pytest.raises(nt.UnsupportedError, match="'discrete' sampling"):
        attend(bilinear, *operands(place))


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("change", [{"align_corners": True}, {"padding_mode": "border"}, {"mode": "nearest"}], ids=str)
def test_a_sampler_with_another_formula_is_refused(monkeypatch, family, change):
    grid_sample = torch.nn.functional.grid_sample
    monkeypatch.setattr(torch.nn.functional, "grid_sample", lambda *it, **given: grid_sample(*it, **given | change))
    with pytest.raises(ValueError, match="MultiscaleDeformableAttention samples by another formula"):
        nt.swap_deformable_attention(layer_of(family, "cpu"))


def test_a_forward_that_would_hide_the_swap_is_refused():
    layer = layer_of("rt_detr_v2", "cpu")
    layer.forward = layer.forward
    with pytest.raises(ValueError, match="has a forward set on the instance"):
        nt.swap_deformable_attention(layer)


def test_a_model_with_no_sampler():
    with pytest.raises(ValueError, match="no MultiScaleDeformableAttention"):
        nt.swap_deformable_attention(torch.nn.Linear(1, 1))


@pytest.mark.full
@pytest.mark.parametrize("family", ["rt_detr_v2", "mask2former"])
def test_a_swapped_model_trains_and_is_saved_as_before(place, tmp_path, family):
    theirs, inputs = build(family, place)
    ours = copy.deepcopy(theirs)
    nt.swap_deformable_attention(ours)
    for model in (ours, theirs):
        results_and_gradients(model.train(), inputs)
        torch.optim.SGD(model.parameters(), lr=1e-4).step()
    ours.save_pretrained(tmp_path)
    torch.testing.assert_close(type(theirs).from_pretrained(tmp_path).to(place).state_dict(), theirs.state_dict())


def test_the_deformable_detr_example_has_transformers_own_loss_curve(device, paths):
    if torch.cuda.is_available() and device != "gpu":
        pytest.skip("the example would choose the GPU")
    made = runpy.run_path(str(EXAMPLES / "deformable_detr.py"), run_name="__main__")
    theirs, ours = torch.tensor(made["curves"]).T
    assert (ours - theirs).abs().max() < 0.02 * (theirs[0] - theirs[-1])
    assert set(paths) == BOTH_PASSES
    encoder = made["encoders"]["Transformers"]
    assert nt.swap_deformable_attention(encoder) == len(encoder.layers)
