"""examples/llama.py against Transformers. NBKERN_TEST_LLAMA names SmolLM2's folder, for the test on real weights."""

import os

import numpy as np
import pytest
from support.arrays import place_of

import nbkern

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
generation = pytest.importorskip("benchmarks.generation")

WORDS = ["<end>", "user", *(f"w{number}" for number in range(46))]
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": len(WORDS)}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
ROPE = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny random model, as Transformers saves one."""
    import tokenizers

    torch.manual_seed(0)
    rope = ROPE | {"original_max_position_embeddings": 32}
    config = transformers.LlamaConfig(**SIZES, rope_parameters=rope, initializer_range=0.12, eos_token_id=0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].role }} {{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return str(folder)


def assert_follows_transformers(device, folder, prompts, steps, tolerance, int4=False):
    """Gives the tokens drawn, and those that Transformers would draw after the same ones."""
    chat = generation.example()["Chat"](folder, int4)
    sequences, tokenizer = [chat.encode(it) for it in prompts], transformers.AutoTokenizer.from_pretrained(folder)
    for sequence, prompt in zip(sequences, prompts, strict=True):
        turn = [{"role": "user", "content": prompt}]
        assert sequence == tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    batch, ours, others = generation.example()["Batch"](chat.model, sequences, steps), [], []
    for step in range(steps):
        logits = batch.step() if step else batch.logits
        assert place_of(logits) == device
        with torch.no_grad():
            expected = np.stack([theirs(torch.tensor([it])).logits[0, -1].numpy() for it in sequences])
        got, tokens = nbkern.to_host(logits), nbkern.to_host(batch.tokens).tolist()
        assert (np.linalg.norm(got - expected, axis=1) < tolerance * np.linalg.norm(expected, axis=1)).all()
        assert tokens == got.argmax(1).tolist()
        sequences = [[*sequence, token] for sequence, token in zip(sequences, tokens, strict=True)]
        ours, others = [*ours, tokens], [*others, expected.argmax(1).tolist()]
    return ours, others


def test_a_random_model_across_the_end_of_a_page(device, folder):
    assert_follows_transformers(device, folder, ["w3 w9", " ".join(WORDS[5:19])], steps=3, tolerance=0.03)


@pytest.mark.full
def test_int4_stays_near(device, folder):
    assert_follows_transformers(device, folder, ["w3 w9 w1"], steps=2, tolerance=0.6, int4=True)


@pytest.mark.full
def test_each_answer_is_shown_with_its_number(device, folder, capsys):
    tokens, _ = assert_follows_transformers(device, folder, ["w3 w9", "w7"], steps=3, tolerance=0.03)
    assert np.all(tokens)
    generation.example()["main"](["w3 w9", "w7", "--model", folder, "--tokens", "3"])
    lines = [" ".join([f"[{at}]", *(WORDS[it] for it in own)]) for at, own in enumerate(np.transpose(tokens), 1)]
    assert capsys.readouterr().out.splitlines() == lines


@pytest.mark.full
def test_the_benchmark_s_peer_takes_the_same_step(device, monkeypatch):
    monkeypatch.setattr(generation, "CONTEXT", 5)
    config, weights = generation.random_model(SIZES, "cpu")
    model = generation.example()["Llama"](config, {name: it.float().numpy() for name, it in weights.items()})

    def on_the_host(array):
        array = nbkern.to_host(array)
        return (
            torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if array.itemsize == 2 else torch.tensor(array)
        )

    expected = generation.in_pytorch(batch := generation.started(model, 2), on_the_host)().float().numpy()
    assert np.linalg.norm(nbkern.to_host(batch.step()) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.full
@pytest.mark.skipif("NBKERN_TEST_LLAMA" not in os.environ, reason="it takes the emulator five minutes")
def test_smollm2(device):
    ours, theirs = assert_follows_transformers(device, os.environ["NBKERN_TEST_LLAMA"], ["Hi"], steps=3, tolerance=0.05)
    assert ours == theirs
