"""swap_layers on small Transformers models with random weights, against eager's float32 gradients."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
from support.marks import full
from support.pytorch import assert_near, assert_same_gradients, nbkern_nodes, torch

import nbkern
import nbkern.torch as nt

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("small_calls")

WORDS = {"vocab_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}
DECODER = WORDS | LAYERS | {"num_key_value_heads": 1, "head_dim": 16}
SPEECH = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 4, "decoder_start_token_id": 1}
HALVES = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
SPEECH |= {f"{it}_{name}": size for it in ("encoder", "decoder") for name, size in HALVES.items()}
TEXT = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
USUAL = {"attention", "norm", "linear"}
OF_WORDS = USUAL | {"linear_cross_entropy"}
FAMILIES = {
    "llama": ("CausalLM", DECODER | {"tie_word_embeddings": True}, OF_WORDS | {"rope", "gated_hidden"}),
    "gemma2": ("CausalLM", DECODER, OF_WORDS | {"rope", "gated_hidden"}),
    "qwen3": ("CausalLM", DECODER, OF_WORDS | {"rope", "gated_hidden"}),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 3}, OF_WORDS | {"rope", "experts_forward"}),
    "gpt2": ("CausalLM", WORDS | {"n_embd": 32, "n_head": 2, "n_layer": 1}, OF_WORDS | {"hidden"}),
    "bert": ("MaskedLM", WORDS | LAYERS, OF_WORDS | {"hidden"}),
    "distilbert": (
        "MaskedLM",
        WORDS | {"dim": 32, "n_heads": 2, "n_layers": 1, "hidden_dim": 48},
        OF_WORDS | {"hidden"},
    ),
    "t5": ("Seq2SeqLM", WORDS | TEXT, OF_WORDS),
    "vit": ("ImageClassification", LAYERS | {"image_size": 8, "patch_size": 4}, USUAL | {"hidden"}),
    "whisper": ("SpeechSeq2Seq", WORDS | SPEECH, OF_WORDS),
}


def build(family, place):
    task, sizes, _ = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 8
    return model.to(place).train()


def batch_for(family, place):
    tokens = torch.randint(3, 48, (2, 6), generator=torch.Generator().manual_seed(1))
    batch = {"input_ids": tokens, "labels": tokens.where(tokens % 5 > 0, -100)}
    if family == "vit":
        batch = {"pixel_values": torch.randn(2, 3, 8, 8), "labels": tokens[:, 0] % 2}
    elif family == "whisper":
        batch = {"input_features": torch.randn(2, 8, 8), "labels": tokens}
    elif family == "qwen3":
        batch["position_ids"] = torch.arange(6) + torch.tensor([[0], [7]])
    return {name: it.to(place) for name, it in batch.items()}


@pytest.fixture(autouse=True)
def quick_kernels():
    with nbkern.options(arch="portable"), torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.mark.parametrize("family", [it if it == "llama" else full(it) for it in FAMILIES])
def test_the_loss_the_logits_and_the_gradients_are_eager_s(place, family):
    reference, batch = build(family, place), batch_for(family, place)
    nt.swap_layers(model := copy.deepcopy(reference))
    got, meant = model(**batch), reference(**batch)
    assert nbkern_nodes(got.loss) >= FAMILIES[family][2]
    assert_near(got.loss, meant.loss, torch.float32)
    (got.loss + meant.loss).backward()
    assert_same_gradients(model, reference, torch.float32, 16)
    assert_near(got.logits, meant.logits, torch.float32, 16)


@pytest.mark.full
def test_with_checkpoints_under_autocast_and_then_saved(place, tmp_path):
    reference, batch = build("llama", place), batch_for("llama", place)
    nt.swap_layers(model := copy.deepcopy(reference))
    model.gradient_checkpointing_enable()
    with torch.autocast(place, torch.bfloat16):
        loss = model(**batch).loss
    (loss + reference(**batch).loss).backward()
    assert_same_gradients(model, reference, torch.bfloat16)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded.lm_head) is torch.nn.Linear
    torch.testing.assert_close(loaded.to(place).state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.full
def test_compiled(place):
    reference, batch = build("llama", place), batch_for("llama", place)
    nt.swap_layers(model := copy.deepcopy(reference))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    (compiled(**batch, use_cache=False).loss + reference(**batch).loss).backward()
    assert_same_gradients(model, reference, torch.float32, 16)


@pytest.mark.full
def test_the_trainer_with_low_rank_adapters(place, tmp_path):
    peft, batch, trained = pytest.importorskip("peft"), batch_for("llama", "cpu"), []
    settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5, "save_strategy": "no", "use_cpu": place == "cpu"}
    for swaps in (True, False):
        model = build("llama", place)
        if swaps:
            nt.swap_layers(model)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM"))
        examples = [{name: it[at] for name, it in batch.items()} for at in range(2)]
        transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=examples
        ).train()
        trained.append(torch.cat([it.flatten() for name, it in model.named_parameters() if "lora_B" in name]))
    assert trained[1].any()
    assert_near(*trained, torch.float32, 64)


def test_unpickling_registers_the_attention_as_a_new_process_needs(monkeypatch):
    nt.swap_layers(model := build("llama", "cpu"))
    saved, tables = pickle.dumps(model), (transformers.AttentionInterface, transformers.AttentionMaskInterface)
    for table in tables:
        monkeypatch.delitem(table._global_mapping, "nbkern")
    assert pickle.loads(saved).config._attn_implementation == "nbkern"
    assert all("nbkern" in table() for table in tables)


def test_rotary_embeddings_and_norms_of_another_formula_are_left():
    config = transformers.AutoConfig.for_model("cohere", **DECODER)
    report = nt.swap_layers(transformers.AutoModelForCausalLM.from_config(config))
    assert {it.what for it in report.left} == {"rotary embedding", "norm"}


@pytest.mark.full
def test_the_example(place, tmp_path, capsys):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 3, "b": 4}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build("gpt2", "cpu").save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text("a b b a", "utf-8-sig")
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"))["main"]
    main([str(text), "--model", str(tmp_path), "--steps", "2", "--batch", "1", "--length", "4"])
    first, last = (float(it.split()[-1]) for it in capsys.readouterr().out.splitlines()[-2:])
    assert last < first
    with pytest.raises(SystemExit, match="has 4 tokens, and --length is 512"):
        main([str(text), "--model", str(tmp_path)])
