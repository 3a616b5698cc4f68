"""Models that need more of the mask function than `sdpa` gives them."""

import pytest
from support.pytorch import assert_near, torch

import nbkern.torch as nt

transformers = pytest.importorskip("transformers")


@pytest.mark.full
def test_a_model_that_replaces_a_missing_mask_stays_causal(place, paths):
    nt.register_transformers()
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
