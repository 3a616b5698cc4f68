"""Ranks sentences against a question with all-MiniLM-L6-v2, in float16 and with no PyTorch. Needs `nbkern[minilm]`.

    python examples/minilm.py "What do cats eat?" "Felines hunt mice." "It may rain." [--model NAME_OR_FOLDER]

The sentences' tokens are packed end to end, so nothing is padded. The layers are nbkern's operations and two kernels.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

import nbkern
from nbkern import tile

try:
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer
except ModuleNotFoundError as error:
    raise SystemExit(f'This example needs {error.name}. In the checkout, run: pip install ".[minilm]"') from None

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # of a sentence, as in sentence-transformers; the rest is cut off
QUESTION = "How do I make a matrix product faster?"
SENTENCES = [
    "The soup needs more salt.",
    "Tensor cores multiply matrices very quickly.",
    "Our train leaves at noon.",
    "Tiling keeps the operands in cache.",
]

WARP = tile.Block(warps=1)  # each kernel gives a row to a warp, whose lanes take its columns in turn
Integers, Matrix, Result = tile.Input(tile.int32, ndim=1), tile.Input(tile.float16), tile.Output(tile.float16)


@nbkern.kernel(WARP)
def look_up(tokens: Integers, places: Integers, words: Matrix, positions: Matrix, kinds: Matrix, out: Result) -> None:
    row = tile.block_index()
    for column in range(tile.lane_index(), out.shape[1], 32):
        out[row, column] = words[tokens[row], column] + positions[places[row], column] + kinds[0, column]


@nbkern.kernel(WARP)
def pool(x: Matrix, starts: Integers, out: tile.Output(tile.float32)) -> None:
    """The mean of a sentence's tokens, scaled to length 1. Their sum gives the same."""
    sentence, squares = tile.block_index(), tile.float32(0)
    for column in range(tile.lane_index(), x.shape[1], 32):
        total = tile.float32(0)
        for row in range(starts[sentence], starts[sentence + 1]):
            total += x[row, column]
        out[sentence, column] = total
        squares += total * total
    length = math.sqrt(tile.warp_sum(squares))
    for column in range(tile.lane_index(), x.shape[1], 32):
        out[sentence, column] /= length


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


class Encoder:
    def __init__(self, model: str = MODEL) -> None:
        folder = folder_of(model)
        self.config = json.loads((folder / "config.json").read_text())
        if (self.config["model_type"], self.config.get("hidden_act")) != ("bert", "gelu"):
            raise ValueError(f"{model} is not a BERT with GELU, as {MODEL} is.")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(min(MOST_TOKENS, self.config["max_position_embeddings"]))
        stored = load_file(folder / "model.safetensors")
        self.weights = {name: nbkern.to_device(array.astype(np.float16)) for name, array in stored.items()}

    def embed(self, sentences: list[str]) -> nbkern.DeviceArray:
        """A float32 row of length 1 for each."""
        ids = [encoding.ids for encoding in self.tokenizer.encode_batch(sentences)]
        tokens = np.concatenate(ids, dtype=np.int32)
        places = np.concatenate([np.arange(len(each)) for each in ids], dtype=np.int32)
        starts = nbkern.to_device(np.cumsum([0, *map(len, ids)], dtype=np.int32))
        width = self.config["hidden_size"]

        x = nbkern.to_device(np.empty((len(tokens), width), np.float16))
        tables = (self.weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type"))
        look_up[len(tokens)](tokens, places, *tables, x)
        x = self.normalize("embeddings", x)
        for number in range(self.config["num_hidden_layers"]):
            x = self.layer(f"encoder.layer.{number}", x, starts)
        embeddings = nbkern.to_device(np.empty((len(sentences), width), np.float32))
        pool[len(sentences)](x, starts, embeddings)
        return embeddings

    def layer(self, name: str, x: nbkern.DeviceArray, starts: nbkern.DeviceArray) -> nbkern.DeviceArray:
        in_heads = x.shape[0], self.config["num_attention_heads"], -1
        q, k, v = (self.linear(f"{name}.attention.self.{it}", x).reshape(in_heads) for it in ("query", "key", "value"))
        mixed = nbkern.attention_varlen(q, k, v, starts, starts).reshape(x.shape)
        x = self.linear(f"{name}.attention.output.dense", mixed, residual=x)
        x = self.normalize(f"{name}.attention.output", x)
        hidden = self.linear(f"{name}.intermediate.dense", x, activation="gelu")
        x = self.linear(f"{name}.output.dense", hidden, residual=x)
        return self.normalize(f"{name}.output", x)

    def linear(self, name: str, x: nbkern.DeviceArray, **fused: Any) -> nbkern.DeviceArray:
        return nbkern.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], **fused)

    def normalize(self, name: str, x: nbkern.DeviceArray) -> nbkern.DeviceArray:
        gain, bias = self.weights[f"{name}.LayerNorm.weight"], self.weights[f"{name}.LayerNorm.bias"]
        return nbkern.layer_norm(x, gain, bias, eps=self.config["layer_norm_eps"])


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
