"""Attention over a prompt, a decoding step from a cache, and sequences of different lengths in one call."""

import numpy as np

import nbkern

rng = np.random.default_rng(0)
batch, length, heads, key_heads, dim = 2, 96, 4, 2, 64
q, k, v = (rng.standard_normal((batch, length, n, dim)).astype(np.float16) for n in (heads, key_heads, key_heads))

# A causal prompt, in the layout that a projection gives. Two query heads share each key head.
prompt = nbkern.attention(q, k, v, is_causal=True, layout="bshd")

# One decoding step. Each entry has its own number of keys, and what lies in its free slots does not matter.
lengths = np.array([96, 41], np.int32)
k_cache, v_cache = k.copy(), v.copy()
k_cache[1, 41:] = v_cache[1, 41:] = np.nan
newest = q[[0, 1], lengths - 1][:, None]
step = nbkern.attention(newest, k_cache, v_cache, kv_lengths=lengths, layout="bshd")
np.testing.assert_allclose(step[:, 0], prompt[[0, 1], lengths - 1], atol=2e-3)

# The same two sequences with no padding, one after the other.
packed = [np.concatenate([x[0], x[1, :41]]) for x in (q, k, v)]
offsets = [0, 96, 137]
together = nbkern.attention_varlen(*packed, offsets, offsets, is_causal=True)
np.testing.assert_allclose(together, np.concatenate([prompt[0], prompt[1, :41]]), atol=2e-3)

print(f"The prompt {prompt.shape}, the step {step.shape} and the packed sequences {together.shape} agree.")
print(nbkern.explain(nbkern.attention, q, k, v, is_causal=True, layout="bshd"))
