"""Ranks sentences against a question with all-MiniLM-L6-v2, in float16 and with no PyTorch. Needs `nbkern[minilm]`.

    python examples/minilm.py "What do cats eat?" "Felines hunt mice." "It may rain." [--model NAME_OR_FOLDER]

The sentences' tokens are packed end to end, so nothing is padded. All the arithmetic is nbkern's.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

import nbkern
from nbkern import DeviceArray

try:
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer
except ModuleNotFoundError as error:
    raise SystemExit(f'This example needs {error.name}. In the checkout, run: pip install ".[minilm]"') from None

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # of a sentence, as in sentence-transformers; the rest is cut off
WORDS, POSITIONS, KINDS = (f"embeddings.{it}_embeddings.weight" for it in ("word", "position", "token_type"))
QUESTION = "How do I make a matrix product faster?"
SENTENCES = [
    "The soup needs more salt.",
    "Tensor cores multiply matrices very quickly.",
    "Our train leaves at noon.",
    "Tiling keeps the operands in cache.",
]


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    try:
        from huggingface_hub import snapshot_download
    except ModuleNotFoundError:
        raise SystemExit(f'{model} is not a folder. To download it, run: pip install ".[minilm]"') from None
    try:
        return Path(snapshot_download(model, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"]))
    except (OSError, ValueError) as error:
        raise SystemExit(f"{model} is not a folder, and could not be downloaded: {error}") from None


def pack(sentences: list[list[int]]) -> list[DeviceArray]:
    """The tokens, their places, where each sentence starts, and where its mean does."""
    lengths = [len(ids) for ids in sentences]
    places = np.concatenate([np.arange(length) for length in lengths])
    arrays = np.concatenate(sentences), places, np.cumsum([0, *lengths]), np.arange(len(lengths) + 1)
    return [nbkern.to_device(array.astype(np.int32)) for array in arrays]


def merged(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With one projection for q, k and v, and with the only kind of token in the table of positions."""
    weights = dict(weights)
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = np.concatenate(parts)
    weights[POSITIONS] = weights[POSITIONS] + weights.pop(KINDS)[0]
    return weights


class Bert:
    def __init__(self, config: dict[str, Any], weights: dict[str, np.ndarray]) -> None:
        self.config = config
        self.weights = {name: nbkern.to_device(array.astype(np.float16)) for name, array in merged(weights).items()}
        width = self.weights[WORDS].shape[1]
        self.unit_gain = nbkern.to_device(np.full(width, width**-0.5, np.float32))  # rms_norm then gives length 1

    def __call__(
        self, tokens: DeviceArray, places: DeviceArray, starts: DeviceArray, means: DeviceArray
    ) -> DeviceArray:
        """A float32 row of length 1 for each sentence. Nothing touches the host, so `nbkern.capture` can record it."""
        x, _ = self.normalize("embeddings", self.weights[WORDS][tokens], residual=self.weights[POSITIONS][places])
        for number in range(self.config["num_hidden_layers"]):
            x = self.layer(f"encoder.layer.{number}", x, starts)

        # With a scale of 0, any query weighs all its sentence's tokens alike.
        x, sentences = x.reshape(len(x), self.config["num_attention_heads"], -1), len(means) - 1
        mean = nbkern.attention_varlen(x[:sentences], x, x, means, starts, scale=0.0)
        return nbkern.rms_norm(mean.reshape(sentences, -1).astype(np.float32), self.unit_gain, eps=0.0)

    def layer(self, name: str, x: DeviceArray, starts: DeviceArray) -> DeviceArray:
        qkv = self.linear(f"{name}.attention.self.qkv", x).reshape(len(x), 3, self.config["num_attention_heads"], -1)
        mixed = nbkern.attention_varlen(qkv[:, 0], qkv[:, 1], qkv[:, 2], starts, starts).reshape(x.shape)
        x = self.linear(f"{name}.attention.output.dense", mixed, residual=x)
        x = self.normalize(f"{name}.attention.output", x)
        hidden = self.linear(f"{name}.intermediate.dense", x, activation="gelu")
        x = self.linear(f"{name}.output.dense", hidden, residual=x)
        return self.normalize(f"{name}.output", x)

    def linear(self, name: str, x: DeviceArray, **fused: Any) -> DeviceArray:
        return nbkern.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], **fused)

    def normalize(self, name: str, x: DeviceArray, **fused: Any) -> Any:
        gain, bias = self.weights[f"{name}.LayerNorm.weight"], self.weights[f"{name}.LayerNorm.bias"]
        return nbkern.layer_norm(x, gain, bias, eps=self.config["layer_norm_eps"], **fused)


class Encoder:
    def __init__(self, model: str = MODEL) -> None:
        folder = folder_of(model)
        config = json.loads((folder / "config.json").read_text())
        if (config["model_type"], config.get("hidden_act")) != ("bert", "gelu"):
            raise ValueError(f"{model} is not a BERT with GELU, as {MODEL} is.")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(min(MOST_TOKENS, config["max_position_embeddings"]))
        self.bert = Bert(config, load_file(folder / "model.safetensors"))

    def embed(self, sentences: list[str]) -> DeviceArray:
        """A float32 row of length 1 for each."""
        return self.bert(*pack([encoding.ids for encoding in self.tokenizer.encode_batch(sentences)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ranks sentences against a question.")
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    given = parser.parse_args()
    embeddings = Encoder(given.model).embed([given.question, *given.sentences])
    cosines = nbkern.to_host(nbkern.matmul(embeddings[1:], embeddings[0]))
    print(given.question)
    for cosine, sentence in sorted(zip(cosines, given.sentences, strict=True), reverse=True):
        print(f"{cosine:7.3f}  {sentence}")
