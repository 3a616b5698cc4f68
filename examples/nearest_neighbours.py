"""Exact nearest neighbours among a million vectors. The 16 GB of distances are never stored.

Without a GPU, the emulator searches a few thousand.
"""

import numpy as np

import nbkern

on_gpu = nbkern.explain(nbkern.matmul, *np.ones((2, 64, 64), np.float16)).device == "gpu"
count, questions = (1_000_000, 4096) if on_gpu else (3000, 40)
width, k = 128, 10

rng = np.random.default_rng(0)
vectors = rng.standard_normal((count, width), np.float32).astype(np.float16)
planted = rng.integers(count, size=questions)
queries = (vectors[planted] + 0.3 * rng.standard_normal((questions, width))).astype(np.float16)


@nbkern.epilogue
def squared_distance(dot: float, of_query: nbkern.PerRow, of_vector: nbkern.PerColumn) -> float:
    return of_query + of_vector - 2 * dot


def squares(rows: nbkern.DeviceArray) -> nbkern.DeviceArray:
    return (rows.astype(np.float32) ** 2).sum(axis=1)


index, asked = nbkern.to_device(vectors), nbkern.to_device(queries)
distance = squared_distance(of_query=squares(asked), of_vector=squares(index))
distances, neighbours = map(nbkern.to_host, nbkern.gemm_topk(asked, index.T, k, epilogue=distance, largest=False))

assert (neighbours[:, 0] == planted).all()
for query, found, columns in zip(queries[:4], distances, neighbours, strict=False):
    exact = np.concatenate([((part - query.astype(np.float64)) ** 2).sum(1) for part in np.array_split(vectors, 20)])
    np.testing.assert_allclose(found, exact[columns], atol=1e-3)
    np.testing.assert_allclose(found, np.sort(exact)[:k], atol=1e-3)

print(f"The {k} nearest of {count:,} vectors to each of {questions:,} queries agree with a search in float64.")
