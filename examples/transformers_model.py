"""A Transformers model on nbkern's attention: it generates from a left-padded batch, and takes a training step.

The weights are random, so nothing is downloaded. `from_pretrained` takes the same `attn_implementation`.
"""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import nbkern.torch

nbkern.torch.register_transformers()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"  # CPU tensors run on the emulator where there is no GPU
config = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    pad_token_id=0,
    initializer_range=0.1,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="nbkern").to(device)

tokens = torch.randint(3, config.vocab_size, (2, 12), device=device)
tokens[0, :5] = config.pad_token_id
is_real = tokens != config.pad_token_id

generated = model.eval().generate(tokens, attention_mask=is_real, max_new_tokens=4, do_sample=False)
print("Generated:", generated[:, tokens.shape[1] :].tolist())

# A token is a label only if a real one comes before it.
labels = torch.where(is_real & is_real.roll(1, 1), tokens, -100)
loss = model.train()(tokens, attention_mask=is_real, labels=labels).loss
loss.backward()

model.set_attn_implementation("eager")
eager_loss = model(tokens, attention_mask=is_real, labels=labels).loss
print(f"The loss is {loss.item():.3f} with nbkern and {eager_loss.item():.3f} with eager attention.")
