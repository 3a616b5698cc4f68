"""examples/minilm.py against Transformers. NBKERN_TEST_MINILM names the model's folder, or else it is downloaded."""

import os
import runpy

import numpy as np
import pytest
from support.arrays import place_of
from support.processes import ROOT

import nbkern

SENTENCES = [
    "",
    "Tensor cores multiply small matrices in one instruction.",
    "Où est la gare, s'il vous plaît? 東京 2024!",
    "A long text is cut at the model's limit. " * 30,
]


@pytest.mark.full
def test_a_captured_random_model_agrees_with_transformers(device):
    for package in ("torch", "transformers", "safetensors", "tokenizers"):
        pytest.importorskip(package)
    from benchmarks.graphs import encoders

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    sizes |= {"vocab_size": 50, "initializer_range": 0.15}  # with smaller weights, q and k would hardly matter
    embed, graph = encoders(sizes, (3, 20), "cpu")
    np.testing.assert_allclose(nbkern.to_host(graph()), embed().numpy(), atol=2e-3)


@pytest.mark.gpu
@pytest.mark.full
def test_the_embeddings_agree_with_transformers(device):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples" / "minilm.py"))
    model = os.environ.get("NBKERN_TEST_MINILM", example["MODEL"])
    embeddings = example["Encoder"](model).embed(SENTENCES)
    assert place_of(embeddings) == device

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    batch = tokenizer(SENTENCES, padding=True, truncation=True, max_length=256, return_tensors="pt")
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((hidden * batch["attention_mask"][..., None]).sum(1)).numpy()
    got = nbkern.to_host(embeddings)
    np.testing.assert_allclose(np.linalg.norm(got, axis=1), 1, rtol=1e-5)
    assert (got * expected).sum(1).min() >= 0.999
