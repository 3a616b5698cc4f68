"""Sinks, continuous batching and experts in Transformers, each against its eager implementation in float32."""

import pytest
from support.marks import full
from support.pytorch import torch

import nbkern
import nbkern.torch as nt

transformers = pytest.importorskip("transformers")

TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2, "pad_token_id": 0}
TINY |= {"bos_token_id": 1, "eos_token_id": None}
ROUTED = {"num_local_experts": 3, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": {},
    "mixtral": ROUTED,
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "hidden_act": "gelu"},
    "gpt_oss": ROUTED | {"sliding_window": 5},
}


def build(family, place, attention="eager", experts="eager", **changes):
    nt.register_transformers()
    config = transformers.AutoConfig.for_model(family, **TINY | CONFIGS[family] | changes)
    torch.manual_seed(0)
    implementations = {"attn_implementation": attention, "experts_implementation": experts}
    model = transformers.AutoModelForCausalLM.from_config(config, **implementations)
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(std=2)
    return model.to(place).eval()


@pytest.fixture
def calls(monkeypatch):
    """The name and the keywords of each."""
    made = []
    for name in ("attention", "attention_varlen", "mixture_of_experts"):

        def noted(*arguments, name=name, function=getattr(nbkern, name), **keywords):  # noqa: B008
            made.append((name, {key for key, it in keywords.items() if it is not None}))
            return function(*arguments, **keywords)

        monkeypatch.setattr(nbkern, name, noted)
    return made


def tokens_of(place):
    return torch.arange(3, 21, device=place).view(2, 9)


def assert_same_logits(ours, eager, place):
    logits = ours(tokens_of(place)).logits
    torch.testing.assert_close(logits, eager(tokens_of(place)).logits, rtol=0, atol=2e-4)
    return logits


def test_sinks(place, calls):
    assert_same_logits(build("gpt_oss", place, "nbkern"), build("gpt_oss", place), place)
    assert [name for name, keywords in calls if "sinks" in keywords] == ["attention"] * 2


@pytest.mark.parametrize("family", [full("mixtral"), full("qwen3_moe")])
def test_experts(place, calls, family):
    models = build(family, place, experts="nbkern"), build(family, place)
    with torch.no_grad():
        assert_same_logits(*models, place)
    assert [name for name, _ in calls] == ["mixture_of_experts"] * 2
    losses = (it.train()(tokens_of(place), labels=tokens_of(place)).loss for it in models)
    ours, eager = (torch.autograd.grad(loss, it.parameters()) for loss, it in zip(losses, models, strict=True))
    for got, expected in zip(ours, eager, strict=True):
        assert got.is_contiguous()
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "attention", "experts"), [("mixtral", "eager", "nbkern"), ("gpt_oss", "nbkern", "eager")]
)
def test_under_torch_compile(place, family, attention, experts):
    with torch.no_grad():
        ours = torch.compile(
            build(family, place, attention, experts), backend="aot_eager", fullgraph=experts == "nbkern"
        )
        assert_same_logits(ours, build(family, place), place)


@pytest.mark.parametrize(
    ("family", "changes", "named"), [("gpt_oss", {}, "biases"), ("mixtral", {"hidden_act": "mish"}, "Mish")]
)
def test_other_experts_are_refused(place, family, changes, named):
    with pytest.raises(nt.UnsupportedError, match=f"Experts has .*{named}"):
        build(family, place, experts="nbkern", **changes)(tokens_of(place))


needs_paged_names = pytest.mark.skipif(
    "paged|sdpa" not in transformers.AttentionInterface(), reason="this release batches only on its own implementations"
)


@needs_paged_names
@pytest.mark.parametrize("family", [full("llama"), full("gpt_oss")])
def test_continuous_batching(place, calls, family):
    """The long prompt is cut into chunks, which meet the others' decoding steps."""
    if str(place) == "cpu":
        pytest.importorskip("psutil")  # by which Transformers sizes its cache
    prompts, count = [[5, 9, 2], list(range(3, 30)), [7]], 4
    settings = transformers.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(block_size=8, num_blocks=32, max_batch_tokens=16)
    ours, eager = build(family, place, "paged|nbkern"), build(family, place)
    results = ours.generate_batch(
        prompts, settings, continuous_batching_config=batching, progress_bar=False, warmup=False
    )
    for result, prompt in zip(results.values(), prompts, strict=True):
        expected = eager.generate(torch.tensor([prompt], device=place), generation_config=settings)[0, -count:]
        assert (result.prompt_ids, result.generated_tokens) == (prompt, expected.tolist())
    assert any("page_table" in keywords for _, keywords in calls)


@needs_paged_names
def test_the_paged_name_needs_a_paged_cache(place):
    with pytest.raises(nt.UnsupportedError, match="got no paged cache"):
        build("llama", place, "paged|nbkern")(tokens_of(place))
