"""Answers several prompts at once with a Llama, in bfloat16 or int4 and with no PyTorch. Needs `nbkern[llama]`.

    python examples/llama.py "Why is the sky blue?" "Name three rivers." [--model NAME_OR_FOLDER] [--int4]

The prompts go through together, end to end. Each later token is one replay of a captured step, from a paged cache.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import nbkern
from nbkern import DeviceArray

try:
    from huggingface_hub import snapshot_download
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream
except ModuleNotFoundError as error:
    raise SystemExit(f'This example needs {error.name}. In the checkout, run: pip install ".[llama]"') from None

MODEL, PROMPTS = "HuggingFaceTB/SmolLM2-135M-Instruct", ["Why is the sky blue?", "Name three rivers."]
PAGE_SIZE = 16


def rotary_tables(config: dict[str, Any], dim: int, length: int) -> list[DeviceArray]:
    rope = {
        "rope_theta": config.get("rope_theta", 1e4),
        **(config.get("rope_parameters") or config.get("rope_scaling") or {}),
    }
    rates, kind = (
        rope["rope_theta"] ** -(np.arange(0, dim, 2) / dim),
        rope.get("rope_type", rope.get("type", "default")),
    )
    if kind == "llama3":  # slow waves are stretched, and quick ones kept
        turns = rope["original_max_position_embeddings"] * rates / (2 * np.pi)
        rates *= np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (1 / rope["factor"], 1))
    elif kind != "default":
        raise ValueError(f"The model's rotary embedding is {kind!r}; this example knows the default one and llama3's.")
    angles = np.outer(np.arange(length), rates)
    return [nbkern.to_device(it(angles).astype(np.float32)) for it in (np.cos, np.sin)]


class Llama:
    def __init__(self, config: dict[str, Any], weights: Mapping[str, Any], int4: bool = False) -> None:
        if config["model_type"] != "llama" or config.get("attention_bias") or config.get("mlp_bias"):
            raise ValueError("The model is not a Llama with no biases.")
        if "quantization_config" in config:
            raise ValueError("The model is quantized already; this example packs one of floats.")

        def dense(name: str) -> DeviceArray:
            return nbkern.to_device(weights[f"{name}.weight"]).astype(bfloat16)

        def matrix(*names: str) -> Any:
            joined = np.concatenate([dense(name) for name in names])
            return nbkern.pack_weight(joined, "int4", group=128) if int4 else joined

        self.config, self.heads, self.eps = config, config["num_attention_heads"], config["rms_norm_eps"]
        self.key_heads = config.get("num_key_value_heads", self.heads)
        self.dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.words, self.last_gain = dense("model.embed_tokens"), dense("model.norm")
        self.head = self.words if config.get("tie_word_embeddings") else matrix("lm_head")
        self.layers = [
            {
                "qkv": matrix(*(f"{layer}.self_attn.{it}_proj" for it in "qkv")),
                "o": matrix(f"{layer}.self_attn.o_proj"),
                **{it: matrix(f"{layer}.mlp.{it}_proj") for it in ("gate", "up", "down")},
                **{it: dense(f"{layer}.{it}_layernorm") for it in ("input", "post_attention")},
            }
            for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"]))
        ]


class Batch:
    """Some sequences in progress, with a cache that has room for `most_new` more tokens of each."""

    def __init__(self, model: Llama, prompts: Sequence[Sequence[int]], most_new: int, **sampling: Any) -> None:
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        if not lengths.min() or lengths.max() + most_new > model.config["max_position_embeddings"]:
            raise ValueError(
                f"With its answer, a prompt must have 1 to {model.config['max_position_embeddings']} tokens."
            )
        counts = -(-(lengths + most_new) // PAGE_SIZE)
        table = np.full((len(prompts), counts.max()), -1, np.int32)
        table[np.arange(counts.max()) < counts[:, None]] = np.arange(counts.sum())
        pool = 2, int(counts.sum()), PAGE_SIZE, model.key_heads, model.dim
        self.model, self.sampling = model, {"seed": 0, "temperature": 0.0, **sampling}
        self.caches = [nbkern.empty(pool, bfloat16) for _ in model.layers]  # a slot is never read before it is written
        self.rotary = rotary_tables(model.config, model.dim, counts.max() * PAGE_SIZE)
        self.table, self.lengths = nbkern.to_device(table), nbkern.to_device(lengths)

        starts = np.cumsum([0, *lengths])
        hidden = self.through_layers(nbkern.to_device(np.concatenate(prompts)), nbkern.to_device(starts))
        self.logits = self.logits_of(hidden[nbkern.to_device(starts[1:] - 1)])
        self.tokens = nbkern.sample(self.logits, offset=self.lengths, **self.sampling)
        self.step = nbkern.capture(self.one_more, nbkern.to_device(np.arange(len(prompts) + 1)))

    def one_more(self, starts: DeviceArray) -> DeviceArray:
        """Nothing touches the host. Gives the logits from which `tokens` is drawn anew."""
        self.lengths += 1
        logits = self.logits_of(self.through_layers(self.tokens, starts))
        nbkern.sample(logits, offset=self.lengths, out=self.tokens, **self.sampling)
        return logits

    def through_layers(self, tokens: DeviceArray, starts: DeviceArray) -> DeviceArray:
        model, x = self.model, self.model.words[tokens]
        paged = {"page_table": self.table, "kv_lengths": self.lengths}
        for layer, cache in zip(model.layers, self.caches, strict=True):
            qkv = nbkern.linear(x, layer["qkv"], rms_weight=layer["input"], rms_eps=model.eps).reshape(
                len(x), -1, model.dim
            )
            q, k, v = qkv[:, : model.heads], qkv[:, model.heads : -model.key_heads], qkv[:, -model.key_heads :]
            q = nbkern.rope_and_append(*cache, q, k, v, *self.rotary, cu_seqlens=starts, **paged)
            mixed = nbkern.empty(q.shape, q.dtype)  # a new result can take one more launch
            nbkern.attention_varlen(
                q, *cache, starts, None, is_causal=True, causal_align="bottom_right", out=mixed, **paged
            )
            x = nbkern.linear(mixed.reshape(len(x), -1), layer["o"], residual=x)
            norm = {"rms_weight": layer["post_attention"], "rms_eps": model.eps}
            hidden = nbkern.gated_linear(x, layer["gate"], layer["up"], activation=model.config["hidden_act"], **norm)
            x = nbkern.linear(hidden, layer["down"], residual=x)
        return x

    def logits_of(self, x: DeviceArray) -> DeviceArray:
        model = self.model
        return nbkern.linear(x, model.head, rms_weight=model.last_gain, rms_eps=model.eps, dtype=np.float32)


class Chat:
    def __init__(self, model: str = MODEL, int4: bool = False) -> None:
        try:
            wanted = ["*.json", "*.jinja", "model*.safetensors"]
            folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted))
        except (OSError, ValueError) as error:
            raise SystemExit(f"{model} is not a folder, and could not be downloaded: {error}") from None

        def read(name: str) -> dict[str, Any]:
            return json.loads(path.read_bytes()) if (path := folder / f"{name}.json").exists() else {}

        config, self.tokenizer = read("config"), Tokenizer.from_file(str(folder / "tokenizer.json"))
        weights = {name: it for path in folder.glob("model*.safetensors") for name, it in load_file(path).items()}
        self.model, self.settings = Llama(config, weights, int4), read("tokenizer_config")
        self.ends = np.ravel((config | read("generation_config")).get("eos_token_id")).tolist()
        if (path := folder / "chat_template.jinja").exists():
            self.settings["chat_template"] = path.read_text("utf-8-sig")

    def encode(self, prompt: str) -> list[int]:
        """As a user's turn, if the model is one for chat."""
        if template := self.settings.get("chat_template"):
            turn = {"messages": [{"role": "user", "content": prompt}], "add_generation_prompt": True}
            environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
            prompt = environment.from_string(template).render(
                self.settings | turn, strftime_now=datetime.now().strftime
            )
        return self.tokenizer.encode(prompt, add_special_tokens=not template).ids

    def answers(self, prompts: Sequence[str], most_new: int, **sampling: Any) -> Iterator[tuple[int, str]]:
        """Each new piece of text, with its prompt's number."""
        batch = Batch(self.model, [self.encode(prompt) for prompt in prompts], most_new, **sampling)
        streams = {number: DecodeStream(skip_special_tokens=True) for number in range(len(prompts))}
        for left in reversed(range(most_new)):
            tokens = nbkern.to_host(batch.tokens).tolist()
            streams = {number: it for number, it in streams.items() if tokens[number] not in self.ends}
            if not streams:
                return
            if left:
                batch.step()  # the GPU makes the next tokens while these are shown
            yield from ((number, it.step(self.tokenizer, tokens[number]) or "") for number, it in streams.items())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Answers several prompts at once.")
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--int4", action="store_true", help="pack the weights")
    parser.add_argument("--tokens", type=int, default=100, help="the most in an answer")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args(arguments)
    lines, sampling = [""] * len(given.prompts), {"temperature": given.temperature, "seed": given.seed}
    for number, piece in Chat(given.model, given.int4).answers(given.prompts, given.tokens, **sampling):
        if piece[:1].isspace() and len(lines[number]) > 70:
            print(f"[{number + 1}]", *lines[number].split(), flush=True)
            lines[number] = ""
        lines[number] += piece
    for number, line in enumerate(lines):
        print(f"[{number + 1}]", *line.split())


if __name__ == "__main__":
    main()
