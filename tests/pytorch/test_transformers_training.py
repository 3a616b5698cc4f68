"""Models that train with attention dropout, a learned position bias or sinks."""

import pytest
from support.pytorch import torch

import nbkern.torch as nt

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.full

TOKENS = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WHISPER = {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
# The sizes, and the name of attention's dropout.
FAMILIES = {
    "bert": (LAYERS, "attention_probs_dropout_prob"),
    "gpt2": ({"n_embd": 32, "n_head": 2, "n_layer": 1}, "attn_pdrop"),
    "t5": ({"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}, "dropout_rate"),
    "whisper": ({"d_model": 32, "num_mel_bins": 4, "max_source_positions": 6, **WHISPER}, "attention_dropout"),
    "gpt_oss": (
        LAYERS | {"num_key_value_heads": 1, "head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2},
        "attention_dropout",
    ),
}
OTHER_DROPOUT = "hidden_dropout_prob", "resid_pdrop", "embd_pdrop"


def gradients_of(family, place, implementation, dropout=0.0, seed=0, dtype=torch.bfloat16):
    """Of a training step on a batch with padding, under autocast."""
    nt.register_transformers()
    sizes, name = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **TOKENS | sizes | {name: dropout})
    config.update(dict.fromkeys(OTHER_DROPOUT, 0.0) | {"use_cache": False})
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).train()
    tokens, is_real = torch.arange(3, 21).view(2, 9), torch.arange(9) < torch.tensor([[9], [6]])
    inputs = {"input_ids": tokens, "attention_mask": is_real}
    if family == "whisper":
        inputs = {"input_features": torch.randn(2, 4, 12)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    upstream = (torch.randn(2, 9, 32) * is_real[..., None]).to(place)
    torch.manual_seed(seed)
    with torch.autocast(place, torch.bfloat16, enabled=dtype == torch.bfloat16):
        result = model.to(place)(**{name: it.to(place) for name, it in inputs.items()}).last_hidden_state
    result.backward(upstream.to(result.dtype))
    return {name: it.grad for name, it in model.named_parameters() if it.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
def test_without_dropout_the_gradients_are_eager_s(place, paths, family):
    ours, eager = (gradients_of(family, place, it) for it in ("nbkern", "eager"))
    truth = gradients_of(family, place, "eager", dtype=torch.float32)
    assert ours.keys() == truth.keys()
    for name, exact in truth.items():
        if not name.endswith("key.bias"):  # whose gradient is 0
            assert (ours[name] - exact).norm() <= 2 * (eager[name] - exact).norm() + 0.03 * exact.norm(), name
    assert paths == {"attention": {"sm90"}, "attention_backward": {"sm90"}}


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_follows_the_seed(place, family):
    first, again, other = (
        torch.cat([it.flatten() for it in gradients_of(family, place, "nbkern", 0.3, seed).values()])
        for seed in (1, 1, 2)
    )
    assert 100 * (first - again).norm() < (first - other).norm() < 10 * first.norm()
