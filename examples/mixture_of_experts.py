"""A mixture-of-experts layer with FP8 weights. No token is copied to its experts or back: the products do that."""

import ml_dtypes
import numpy as np

import nbkern

rng = np.random.default_rng(0)
tokens, width, inner, experts, chosen = 100, 256, 384, 6, 2
BY_ROW, BY_SQUARE = (1, 128), (128, 128)

x = rng.standard_normal((tokens, width)).astype(ml_dtypes.bfloat16)
router = (rng.standard_normal((width, experts)) / width**0.5).astype(x.dtype)
up, down = (rng.standard_normal((experts, *it), np.float32) / it[1] ** 0.5 for it in ((inner, width), (width, inner)))


@nbkern.epilogue
def weighted_relu_squared(acc: float, share: nbkern.PerRow) -> float:
    return share * max(acc, 0.0) ** 2


def through_experts(rows: nbkern.DeviceArray, weights: np.ndarray, **keywords: object) -> nbkern.DeviceArray:
    """The weights are (experts, outputs, inputs), as a model stores them. It would quantize them only once."""
    a, scale_a = nbkern.quantize(rows, "float8_e4m3fn", block=BY_ROW)
    b, scale_b = nbkern.quantize(nbkern.to_device(weights), "float8_e4m3fn", block=BY_SQUARE)
    scales = {"scale_a": scale_a, "scale_b": scale_b.mT, "block_a": BY_ROW, "block_b": BY_SQUARE}
    return nbkern.grouped_matmul(a, b.mT, sizes, **scales, **keywords)


# Each token picks two experts. Sorting the picks by expert makes the groups.
# A model would sort on the GPU, since sizes and indices may stay there.
probabilities = nbkern.gemm_softmax(x, router, dtype="float32")
picks = np.argsort(-probabilities)[:, :chosen]
shares = np.take_along_axis(probabilities, picks, axis=1)
order, sizes = np.argsort(picks, axis=None, kind="stable"), np.bincount(picks.ravel(), minlength=experts)

activation = weighted_relu_squared(share=shares.ravel()[order])
hidden = through_experts(nbkern.to_device(x), up, gather=order // chosen, epilogue=activation)
by_pick = through_experts(hidden, down, scatter=order)
y = nbkern.to_host(nbkern.matmul(np.ones(chosen, x.dtype), by_pick.reshape(tokens, chosen, width)))

inside = np.maximum(np.einsum("tw,tciw->tci", x.astype(np.float64), up[picks]), 0) ** 2
expected = np.einsum("tc,tci,tcwi->tw", shares, inside, down[picks])
error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
assert error < 0.08, error  # FP8 keeps four bits of each operand

print(f"The experts took {sizes.tolist()} tokens. The results agree with float64 to {error:.1%}.")
