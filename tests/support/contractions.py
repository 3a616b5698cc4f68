"""Judges a contraction against NumPy's in float64, and draws random ones."""

import ml_dtypes
import numpy as np

import nbkern


def contracted(subscripts, **keywords):
    """`einsum` with all its arguments by name. Those named by one letter are the operands."""
    operands = [keywords.pop(name) for name in sorted(keywords) if len(name) == 1]
    return nbkern.einsum(subscripts, *operands, **keywords)


def assert_contraction(got, subscripts, operands, roundings=0):
    """Integers must be exact. `roundings` counts the intermediates that may have the operands' precision."""
    if got.dtype.kind in "biu":
        wide = [it.astype(got.dtype if got.dtype.kind == "b" else np.uint64) for it in operands]
        np.testing.assert_array_equal(got, np.einsum(subscripts, *wide).astype(got.dtype), strict=True)
        return
    wide = [it.astype(np.complex128 if got.dtype.kind == "c" else np.float64) for it in operands]
    expected, magnitude = np.einsum(subscripts, *wide), np.einsum(subscripts, *map(np.abs, wide))
    result = ml_dtypes.finfo(got.dtype)
    slack = 16 * min(float(result.eps), 2.0**-23) + roundings * float(result.eps)
    bound = np.abs(expected) * float(result.eps) * 0.71 + magnitude * slack + float(result.smallest_subnormal)
    assert got.shape == expected.shape
    assert (np.abs(got.astype(expected.dtype) - expected) <= bound).all(), subscripts


def draw_contraction(rng, lengths=(0, 1, 1, *[2, 3, 4] * 6), letters="abcdEF"):
    """Subscripts, and the operands' shapes."""
    sizes = {letter: int(rng.choice(lengths)) for letter in (*letters, 0, 1)}
    terms, shapes = [], []
    for _ in range(rng.choice([1, 2, 2, 2, 3, 4, 5])):
        term = [str(it) for it in rng.choice(list(letters), rng.integers(5), replace=rng.random() < 0.2)]
        own = {letter: 1 if rng.random() < 0.1 else length for letter, length in sizes.items()}
        shape = [own[letter] for letter in term]
        if rng.random() < 0.2:
            at = rng.integers(len(term) + 1)
            term[at:at], shape[at:at] = ["..."], [own[0], own[1]][rng.integers(3) :]
        terms.append(term)
        shapes.append(tuple(shape))
    used = sorted({it for term in terms for it in term})
    result = "".join(it for it in rng.permutation(used) if it == "..." or rng.random() < 0.5)
    return ",".join(map("".join, terms)) + f"->{result}" * (rng.random() < 0.8), shapes
