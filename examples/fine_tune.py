"""Fine-tunes a pretrained language model on a text, with one line for nbkern. Needs Transformers.

python examples/fine_tune.py [TEXT_FILE] [--model NAME_OR_FOLDER] [--steps 100] [--out FOLDER]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nbkern.torch


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on a text.")
    parser.add_argument("text", nargs="?", type=Path, default=Path(__file__).parents[1] / "docs" / "architecture.md")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="of a sequence, in tokens")
    parser.add_argument("--out", type=Path, help="a folder to save the model in")
    given = parser.parse_args(arguments)
    try:
        text = given.text.read_text("utf-8-sig")
        tokenizer, model = (it.from_pretrained(given.model) for it in (AutoTokenizer, AutoModelForCausalLM))
    except (OSError, ValueError) as error:
        raise SystemExit(f"{given.text} or {given.model} cannot be read: {error}") from None
    device = "cuda" if torch.cuda.is_available() else "cpu"  # CPU tensors run on the emulator
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
    if len(tokens) < given.length:
        raise SystemExit(f"{given.text} has {len(tokens)} tokens, and --length is {given.length}.")

    model.to(device, torch.float32).train()
    print(nbkern.torch.swap_layers(model))

    optimizer, windows = torch.optim.AdamW(model.parameters(), lr=1e-4), tokens.unfold(0, given.length, 1)
    for step in range(given.steps):
        batch = windows[torch.randint(len(windows), (given.batch,))]
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == given.steps - 1:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)
    if given.out:
        model.save_pretrained(given.out)
        tokenizer.save_pretrained(given.out)


if __name__ == "__main__":
    main()
