"""Small models with random weights. In bfloat16, nbkern may be twice as far from float32 as eager attention is."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.pytorch import assert_near, band, plain_attention, random_tensors, torch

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
    keywords |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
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


@pytest.mark.full
def test_a_model_compiles_to_one_graph(place, paths):
    tokens, is_real = left_padded(place, 9, (3, 0))
    ours, *peers = three_models("llama", place)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        logits = [
            model(tokens, attention_mask=is_real, use_cache=False).logits[is_real] for model in (compiled, *peers)
        ]
    assert_as_near_as_eager(*logits)
    assert paths == {"attention": {"sm90"}}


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


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("t5", {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}),
        ("pegasus_x", {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "block_size": 4, "init_std": 0.3}),
    ],
    ids=["position bias", "written for eager masks"],
)
def test_encoders_and_cross_attention(place, paths, family, sizes):
    tokens, is_real = left_padded(place, 8, (3, 0))
    outputs = []
    for implementation in ("nbkern", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes)
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation).to(place).eval()
        with torch.no_grad():
            outputs.append(model(tokens, attention_mask=is_real, decoder_input_ids=tokens[:, 3:]).last_hidden_state)
    assert_near(*outputs, torch.float32)
    assert set(paths) == {"attention"}


@pytest.mark.full
def test_a_model_that_replaces_a_missing_mask_stays_causal(place, paths):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = torch.arange(2, 14, device=place).view(2, 6)
    outputs = []
    for implementation in ("nbkern", "eager"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("doge", vocab_size=16, initializer_range=0.3, **sizes)
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation).to(place).eval()
        with torch.no_grad():
            outputs.append(model(tokens).last_hidden_state)
    assert_near(*outputs, torch.float32)
    assert set(paths) == {"attention"}


def attend(*operands, is_causal=True, **keywords):
    layer = SimpleNamespace(is_causal=is_causal)
    return transformers.AttentionInterface()["nbkern"](layer, *operands, **keywords)[0].transpose(1, 2)


@pytest.mark.parametrize(
    ("keywords", "keep"),
    [
        ({}, band(5, 7, shift=2)),
        ({"sliding_window": 3}, band(5, 7, 2, shift=2)),
        ({"is_causal": False}, None),
    ],
    ids=["causal", "window", "bidirectional"],
)
def test_with_no_mask_the_queries_are_the_last_tokens(place, keywords, keep):
    operands = random_tensors(place, torch.bfloat16, (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 16))
    expected = plain_attention(*(x.cpu().double() for x in operands), keep, scale=0.2)
    assert_near(attend(*operands, None, scaling=0.2, **keywords), expected, torch.bfloat16)


def test_what_would_change_the_result_is_refused_by_name(place):
    q, bias = random_tensors(place, torch.float64, (1, 2, 4, 8), (1, 2, 4, 4))
    for name, value in {
        "dropout": 0.1,
        "s_aux": q[0, :, 0, 0],
        "cache": object(),
        "indices": torch.arange(2),
        "output_attentions": True,
        "position_bias": bias,
        "cu_seq_lens_q": torch.tensor([0, 1, 4]),
    }.items():
        with pytest.raises(nt.UnsupportedError, match=name):
            attend(q, q, q, None, **{name: value})
    model = build("gpt2", place, "nbkern", attn_pdrop=0.1).train()
    with pytest.raises(nt.UnsupportedError, match=r"attention dropout is 0\.1"):
        forward(model, *left_padded(place, 4, (0,)))


def test_a_model_that_would_misread_the_mask_is_refused(place):
    config = transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=8, n_layer=1, n_head=1)
    model = transformers.AutoModel.from_config(config, attn_implementation="nbkern").to(place)
    with pytest.raises(nt.UnsupportedError, match="bloom model computes its attention itself"):
        model(left_padded(place, 4, (0,))[0])


@pytest.mark.full
def test_the_language_model_example(device, paths):
    if torch.cuda.is_available() and device != "gpu":
        pytest.skip("the example would choose the GPU")
    made = runpy.run_path(str(EXAMPLES / "transformers_model.py"))
    assert made["loss"].item() == pytest.approx(made["eager_loss"].item(), rel=0.01)
    assert paths == ON_HOPPER


def test_the_deformable_detr_example_has_transformers_own_loss_curve(device, paths):
    if torch.cuda.is_available() and device != "gpu":
        pytest.skip("the example would choose the GPU")
    made = runpy.run_path(str(EXAMPLES / "deformable_detr.py"), run_name="__main__")
    theirs, ours = torch.tensor(made["curves"]).T
    assert (ours - theirs).abs().max() < 0.02 * (theirs[0] - theirs[-1])
    assert set(paths) == {"deformable_attention", "deformable_attention_backward"}
    encoder = made["encoders"]["Transformers"]
    assert nt.swap_deformable_attention(encoder) == len(encoder.layers)
    with pytest.raises(ValueError, match="no MultiScaleDeformableAttention"):
        nt.swap_deformable_attention(torch.nn.Linear(1, 1))
