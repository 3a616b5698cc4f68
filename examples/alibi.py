"""ALiBi as a `score_mod`: each head's scores fall with the distance to the key, and no bias matrix is ever made."""

import numpy as np

import nbkern


@nbkern.score_mod
def alibi(score: float, batch: int, head: int, i: int, j: int, slope: nbkern.PerHead) -> float:
    return score + slope * (j - i)


rng = np.random.default_rng(0)
batch, heads, length, dim = 2, 4, 96, 64
q, k, v = (rng.standard_normal((batch, heads, length, dim)).astype(np.float16) for _ in range(3))
slopes = np.exp2(-8 * np.arange(1, heads + 1, dtype=np.float32) / heads)

prompt = nbkern.attention(q, k, v, is_causal=True, score_mod=alibi(slope=slopes))

# The same from a mask, whose size grows with the square of the length.
ahead = np.arange(length) - np.arange(length)[:, None]
bias = (slopes[:, None, None] * ahead).astype(np.float32)
np.testing.assert_allclose(prompt, nbkern.attention(q, k, v, bias, is_causal=True), atol=2e-3)

# A decoding step. With "bottom_right", the one query's i is that of the last key.
step = nbkern.attention(q[:, :, -1:], k, v, causal_align="bottom_right", score_mod=alibi(slope=slopes))
np.testing.assert_allclose(step, prompt[:, :, -1:], atol=2e-3)

print(f"{slopes.nbytes} bytes of slopes agree with {bias.nbytes:,} bytes of bias, and the step with the prompt.")
