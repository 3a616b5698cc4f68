"""Small models with random weights. In bfloat16, nbkern may be twice as far from float32 as eager attention is."""

import runpy
from pathlib import Path

import pytest
from support.pytorch import torch

import nbkern
import nbkern.torch as nt

transformers = pytest.importorskip("transformers")

EXAMPLES = Path(__file__).parents[2] / "examples"
VOCABULARY = 64
# Weights this large make attention far from uniform, and the window and the cap are small enough to matter.
COMMON = {
    "vocab_size": VOCABULARY,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
CONFIGS = {
    "gpt2": {"n_embd": 128, "n_head": 2, "scale_attn_by_inverse_layer_idx": True, **NO_DROPOUT},
    "llama": GROUPED,
    "gemma2": {
        "head_dim": 64,
        "query_pre_attn_scalar": 32,
        "sliding_window": 5,
        "attn_logit_softcapping": 2.0,
        **GROUPED,
    },
}
CONFIGS["gemma2 with heads of 256"] = CONFIGS["gemma2"] | {"head_dim": 256, "query_pre_attn_scalar": 256}
EACH_FAMILY = [name if name == "gemma2" else pytest.param(name, marks=pytest.mark.full) for name in CONFIGS]
ON_HOPPER = {"attention": {"sm90"}, "attention_backward": {"sm90"}}


@pytest.fixture(autouse=True)
def registered():
    nt.register_transformers()


def build(family, place, implementation, dtype=torch.bfloat16, **changes):
    """The weights are the same for every implementation and dtype."""
    sizes = COMMON | CONFIGS[family] | changes
    config = transformers.AutoConfig.for_model(family.split()[0], num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.data = parameter.bfloat16().to(dtype)
    return model.to(place)


def three_models(family, place):
    """Ours, the peer and the truth."""
    return build(family, place, "nbkern"), build(family, place, "eager"), build(family, place, "eager", torch.float32)


def left_padded(place, length, padding, seed=0):
    """Each row counts from a random token, which a model can learn."""
    starts = torch.randint(VOCABULARY, (len(padding), 1), generator=torch.Generator().manual_seed(seed))
    is_real = torch.arange(length) >= torch.tensor(padding)[:, None]
    tokens = (starts + torch.arange(length)) % (VOCABULARY - 2) + 2
    return (tokens * is_real).to(place), is_real.to(place)


def forward(model, tokens, is_real):
    """What a padding token predicts is left out: with no key to see, eager attention gives it the values' mean."""
    labels = torch.where(is_real & is_real.roll(1, 1), tokens, -100)
    positions = (is_real.cumsum(1) - 1).clamp_min(0)
    return model(tokens, attention_mask=is_real, position_ids=positions, labels=labels, use_cache=False)


def assert_as_near_as_eager(ours, eager, truth):
    error, allowed = ((it.float() - truth).norm() / truth.norm() for it in (ours, eager))
    assert error <= 2 * allowed < 0.1


def compare_one_step(family, place, length, padding):
    tokens, is_real = left_padded(place, length, padding)
    logits, gradients = [], []
    for model in three_models(family, place):
        output = forward(model.train(), tokens, is_real)
        output.loss.backward()
        logits.append(output.logits.detach()[is_real])
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_as_near_as_eager(*logits)
    assert_as_near_as_eager(*gradients)


def compare_generation(family, place, length, padding, steps, **keywords):
    """Rounding can change a choice between near equals, so the peers score our tokens, with no cache."""
    tokens, is_real = left_padded(place, length, padding)
    ours, *peers = (model.eval() for model in three_models(family, place))
    keywords = {
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "disable_compile": True,
    } | keywords
    generated = ours.generate(tokens, attention_mask=is_real.long(), max_new_tokens=steps, **keywords)
    is_real = torch.nn.functional.pad(is_real, (0, steps), value=True)
    with torch.no_grad():
        scored = [forward(model, generated.sequences, is_real).logits[:, length - 1 : -1] for model in peers]
    assert_as_near_as_eager(torch.stack(generated.logits, 1), *scored)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_logits_and_gradients_of_a_left_padded_batch(place, paths, family):
    compare_one_step(family, place, 9, (3, 0))
    assert paths == ON_HOPPER


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_cached_generation_from_a_left_padded_batch(place, paths, family):
    compare_generation(family, place, 9, (3, 0), steps=3)
    assert paths == {"attention": {"sm90"}}


@pytest.mark.full
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("family", "padding"), [("llama", (0, 0)), ("gemma2", (0, 0)), ("gemma2", (2, 0))], ids=str)
def test_generation_with_each_cache_as_the_window_fills(place, family, padding, cache):
    compare_generation(family, place, 3, padding, steps=5, cache_implementation=cache)


@pytest.mark.full
def test_several_tokens_continue_from_a_cache(place):
    tokens, _ = left_padded(place, 9, (0, 0))
    ours, *peers = (model.eval() for model in three_models("llama", place))
    with torch.no_grad():
        cache = ours(tokens[:, :5], use_cache=True).past_key_values
        continued = ours(tokens[:, 5:], past_key_values=cache).logits
        assert_as_near_as_eager(continued, *(model(tokens).logits[:, 5:] for model in peers))


@pytest.fixture
def masks(paths, monkeypatch):
    """The rows of the mask, `is_causal` and the window, of each forward call."""
    seen, attention = set(), nbkern.attention

    def watched(q, k, v, mask, **keywords):
        seen.add((None if mask is None else mask.shape[-2], keywords["is_causal"], keywords["window"]))
        return attention(q, k, v, mask, **keywords)

    monkeypatch.setattr(nbkern, "attention", watched)
    return seen


def causal_and_window(rows):
    return {(rows, True, None), (rows, True, (4, 0))}


@pytest.mark.parametrize(
    ("padding", "rows"), [((3, 0), 1), pytest.param((0, 0), None, marks=pytest.mark.full)], ids=str
)
def test_causality_windows_and_padding_need_no_matrix(place, masks, padding, rows):
    with torch.no_grad():
        forward(build("gemma2", place, "nbkern"), *left_padded(place, 9, padding))
    assert masks == causal_and_window(rows)


@pytest.mark.full
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_keeps_the_mask_s_meaning(place, masks, is_reentrant):
    gradients = []
    for model in three_models("gemma2", place):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        forward(model.train(), *left_padded(place, 9, (3, 0))).loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_as_near_as_eager(*gradients)
    assert masks == causal_and_window(1)


@pytest.mark.full
@pytest.mark.parametrize("how", ["whole", "dynamic", "checkpointed", "layers"])
def test_a_training_step_compiles_with_no_break(place, paths, masks, how):
    tokens, is_real = left_padded(place, 9, (3, 0))
    ours, *peers = (model.train() for model in three_models("gemma2", place))
    torch.compiler.reset()
    if how == "checkpointed":
        ours.gradient_checkpointing_enable()
        ours.disable_input_require_grads()  # its hook would break the graph
    for part in ours.model.layers if how == "layers" else [ours]:
        part.compile(fullgraph=True, backend="aot_eager", dynamic=how == "dynamic")
    gradients = []
    for model in (ours, *peers):
        model(tokens, attention_mask=is_real, use_cache=False).logits[is_real].float().square().sum().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_as_near_as_eager(*gradients)
    assert paths == ON_HOPPER
    assert masks == causal_and_window(1)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_generation_with_a_static_cache(place, backend):
    """The masks are made outside the graph, and with Inductor, the steps are replays of a CUDA graph."""
    settings = transformers.CompileConfig(
        fullgraph=True, backend=backend, mode="reduce-overhead" if backend == "inductor" else None
    )
    settings._compile_all_devices = True
    torch.compiler.reset()
    keywords = {"cache_implementation": "static", "compile_config": settings, "disable_compile": False}
    compare_generation("gemma2", place, 9, (3, 0), steps=5, **keywords)


@pytest.mark.full
def test_an_exported_model_reads_its_padding(place):
    tokens, is_real = left_padded(place, 9, (3, 0))
    ours, *peers = (model.eval() for model in three_models("gemma2", place))
    exported = torch.export.export(ours, (tokens,), {"attention_mask": torch.ones_like(is_real), "use_cache": False})
    with torch.no_grad():
        outputs = [it(tokens, attention_mask=is_real, use_cache=False) for it in (exported.module(), *peers)]
    assert_as_near_as_eager(*(it.logits[is_real] for it in outputs))


@pytest.mark.gpu
@pytest.mark.parametrize("family", CONFIGS)
def test_logits_generation_and_fifty_training_steps_over_several_tiles(place, paths, family):
    length, padding = 200, (150, 37, 0, 0)
    compare_one_step(family, place, length, padding)
    compare_generation(family, place, length, padding, steps=8)
    curves = []
    for model in three_models(family, place)[:2]:
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-3), []
        for step in range(50):
            loss = forward(model, *left_padded(place, length, padding, seed=step)).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    ours, eager = curves
    assert ours[-1] < ours[0] / 4
    assert (ours - eager).abs().max() < 0.01 * eager[0]
    assert paths == ON_HOPPER


@pytest.mark.parametrize("how", ["plain", *(pytest.param(it, marks=pytest.mark.full) for it in ("layers", "whole"))])
def test_packed_sequences_take_the_varlen_kernels(place, paths, how):
    """Unless the mask is made in a compiled graph."""
    tokens, _ = left_padded(place, 9, (0, 0))
    positions = torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 0, 0, 1, 2, 3]], device=place)
    ours, *peers = (model.train() for model in three_models("gemma2", place))
    torch.compiler.reset()
    for part in {"plain": [], "layers": ours.model.layers, "whole": [ours]}[how]:
        part.compile(fullgraph=True, backend="aot_eager")
    gradients = []
    for model in (ours, *peers):
        model(tokens, position_ids=positions, use_cache=False).logits.float().square().sum().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_as_near_as_eager(*gradients)
    assert set(paths) == (set(ON_HOPPER) if how == "whole" else {"attention_varlen", "attention_varlen_backward"})


@pytest.mark.full
def test_the_language_model_example(device, paths):
    if torch.cuda.is_available() and device != "gpu":
        pytest.skip("the example would choose the GPU")
    made = runpy.run_path(str(EXAMPLES / "transformers_model.py"))
    assert made["loss"].item() == pytest.approx(made["eager_loss"].item(), rel=0.01)
    assert paths == ON_HOPPER
