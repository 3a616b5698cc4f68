"""The values of products of Dask arrays, on the synchronous and threaded schedulers."""

import dask
import numpy as np
import pytest
from support import fusion_reference, topk
from support.checking import assert_product, bfloat16, random_array
from support.chunks import computed, cut, cut_at_random
from support.contractions import assert_contraction, draw_contraction
from support.fusion_functions import prologue_call, relu_call, statistics_call
from support.fusion_reference import assert_within
from support.marks import full

import nbkern
from nbkern.runtime import staging

pytestmark = pytest.mark.usefixtures("device")
SHORT, LONG = 12, 4  # chunks of a K of 36: three, which one task joins, and nine, which make three parts
CUPY = pytest.param("cupy", marks=pytest.mark.gpu)


def matrices(a_shape=(6, 36), b_shape=(36, 10), dtype=np.float16, seed=0):
    rng = np.random.default_rng(seed)
    return random_array(rng, a_shape, dtype), random_array(rng, b_shape, dtype)


@pytest.mark.parametrize("kind", ["host", "device", CUPY])
@pytest.mark.parametrize("terms", [36, SHORT, LONG])
def test_a_product_has_chunks_of_its_operands_kind(kind, terms):
    a, b = matrices()
    left = cut(a, (3, terms), kind)
    c = nbkern.matmul(left, cut(b, (terms, 5)))
    assert (c.chunks, type(c._meta)) == (((3, 3), (5, 5)), type(left._meta))
    assert_product(computed(c), a, b)
    assert_product(nbkern.to_host(c.compute(scheduler="sync")), a, b)


@pytest.mark.parametrize("place", [np.asarray, np.ndarray.tolist, nbkern.to_device])
def test_another_array_is_cut_to_fit(place):
    a, b = matrices()
    c = nbkern.matmul(cut(a, (3, LONG)), place(b), dtype=np.float16)
    assert c.chunks == ((3, 3), (10,))
    assert_product(computed(c), a, b)


def test_a_device_array_s_operator_gives_a_graph():
    a, b = matrices()
    assert_product(computed(nbkern.to_device(a) @ cut(b, SHORT)), a, b)
    assert_product(computed(cut(a, SHORT) @ nbkern.to_device(b)), a, b)


def test_parts_are_not_rounded():
    a = np.repeat(np.float16([[60000, 1, -60000]]), 12, axis=1)  # a part would overflow, or swallow the ones
    assert computed(nbkern.matmul(cut(a, LONG), np.ones((36, 1), np.float16))) == 12


@pytest.mark.parametrize("terms", [SHORT, LONG])
def test_each_product_moves_its_chunks_up_and_only_the_result_down(terms, monkeypatch):
    (a, b), moved, transfer = matrices(), {True: 0, False: 0}, staging.transfer

    def counted(device, address, array, layout, stream, is_upload):
        moved[is_upload] += array.nbytes
        transfer(device, address, array, layout, stream, is_upload)

    monkeypatch.setattr(staging, "transfer", counted)
    c = computed(nbkern.matmul(cut(a, (3, terms)), cut(b, (terms, 5))))
    assert moved == {True: 2 * (a.nbytes + b.nbytes), False: c.nbytes}


def test_threads_give_the_same_bits():
    a, b = matrices()
    c = nbkern.matmul(cut(a, (3, LONG)), cut(b, (LONG, 5)))
    np.testing.assert_array_equal(c.compute(scheduler="threads", num_workers=4), computed(c), strict=True)


SHAPES = [
    ((6, 36), (36, 10)),
    full((36,), (36, 10)),
    full((6, 36), (36,)),
    full((36,), (36,)),
    full((3, 1, 4, 20), (2, 20, 5)),
    full((20,), (3, 20, 5)),
    full((1, 1), (1, 1)),
    ((4, 0), (0, 5)),
    ((0, 36), (36, 5)),
    full((0, 4, 36), (36, 5)),
]


@pytest.mark.parametrize("seed", [0, full(1), full(2)])
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
def test_any_shapes_in_chunks_that_do_not_line_up(a_shape, b_shape, seed):
    (a, b), rng = matrices(a_shape, b_shape), np.random.default_rng(seed)
    assert_product(computed(nbkern.matmul(cut_at_random(rng, a, 5), cut_at_random(rng, b, 5))), a, b)


@pytest.mark.full
@pytest.mark.parametrize("terms", [SHORT, LONG])
@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        *((it, None) for it in (bfloat16, np.float32, np.float64, np.complex64, np.int8, np.uint64, bool)),
        (np.float16, np.float32),
        (np.float32, np.float64),
        (np.float64, np.float16),
        (np.complex128, np.complex64),
        (np.int8, np.int32),
        (bool, np.int32),
    ],
)
def test_types_are_matmul_s(given, dtype, terms):
    a, b = matrices(dtype=given)
    c = computed(nbkern.matmul(cut(a, (6, terms)), b, dtype=dtype))
    assert c.dtype == (dtype or given)
    assert_product(c, a, b)


@pytest.mark.full
@pytest.mark.parametrize("terms", [64, 16])
@pytest.mark.parametrize("product", [nbkern.matmul, lambda *both, tf32: nbkern.einsum("ij,jk", *both, tf32=tf32)])
def test_tf32_reaches_the_tasks(product, terms):
    a, b = np.full((64, 128), 1 + 2.0**-15, np.float32), np.ones((128, 64), np.float32)
    for tf32, expected in ((True, 128), (False, 128 + 2.0**-8)):
        assert (computed(product(cut(a, (64, terms)), b, tf32=tf32)) == expected).all()


def test_the_options_of_the_call_hold_in_its_tasks():
    a, b = matrices()
    with nbkern.options(memory_limit=10):
        limited = nbkern.matmul(cut(a, SHORT), b)
    assert limited.name != nbkern.matmul(cut(a, SHORT), b).name == nbkern.matmul(cut(a, SHORT), b).name
    with pytest.raises(MemoryError, match="memory_limit is 10"):
        limited.compute(scheduler="threads")


@pytest.mark.parametrize("terms", [SHORT, LONG])
@pytest.mark.parametrize("x_shape", [(6, 36), full((2, 3, 36)), full((36,))], ids=str)
def test_linear_finishes_the_whole_sum_once(x_shape, terms):
    (x, weight), (bias, residual) = matrices(x_shape, (10, 36)), matrices(10, (*x_shape[:-1], 10), seed=1)
    y = nbkern.linear(cut(x, terms), cut(weight, (5, terms)), bias, activation="relu", residual=cut(residual, 5))
    assert_within(computed(y), fusion_reference.linear(x, weight, bias, activation="relu", residual=residual))
    assert_product(computed(nbkern.linear(x, cut(weight, (5, terms)))), x, weight.T)


@pytest.mark.parametrize("terms", [SHORT, LONG])
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize(
    "make", [relu_call, statistics_call, prologue_call], ids=["epilogue", "reductions", "prologue"]
)
@pytest.mark.full
def test_a_function_s_operands_are_cut_as_the_product_is(make, batch, terms):
    call = make((6, 20, 36), batch=batch)
    arrays = {**call.operands, "a": cut(call.operands["a"], (*[1] * len(batch), 3, terms))}
    arrays |= {"b": cut(arrays["b"], (terms, 4)), "gain": cut(arrays["gain"], 12)}
    results, expected = call.function(**arrays), call.reference(**call.operands, tf32=False)
    results, expected = (it if type(it) is tuple else (it,) for it in (results, expected))
    for result, wanted in zip(results, expected, strict=True):
        assert_within(computed(result), wanted)


@pytest.mark.full
@pytest.mark.parametrize("terms", [SHORT, LONG])
@pytest.mark.parametrize(
    "shapes", [((6, 36), (36,)), ((36,), (36, 10)), ((6, 36), (36, 0)), ((0, 36), (36, 10))], ids=str
)
def test_reductions_of_vectors_and_of_nothing(shapes, terms):
    @nbkern.epilogue
    def statistics(acc, shift: nbkern.Scalar) -> tuple[nbkern.RowSum, nbkern.ColumnMax]:
        return acc + shift, acc

    a, b = (np.round(it) for it in matrices(*shapes))
    lazy = nbkern.matmul(cut(a, terms), cut(b, terms), epilogue=statistics(shift=cut(np.array(2, np.float32), ())))
    sums = a.reshape(-1, 36).astype(np.float32) @ (b if b.ndim > 1 else b[:, None])
    for got, wanted, own in zip(
        computed(*lazy), ((sums + 2).sum(1), sums.max(0, initial=-np.inf)), (a.shape[:-1], b.shape[1:]), strict=True
    ):
        np.testing.assert_array_equal(got, wanted.reshape(own), strict=True)


@pytest.mark.full
def test_tasks_see_the_constants_that_the_call_saw():
    (a, b), gain, results = (np.round(it) for it in matrices()), 0.0, []

    @nbkern.epilogue
    def amplified(acc) -> tuple[nbkern.PerElement]:
        return (acc * gain,)

    for gain in (2.0, 3.0):  # noqa: B007
        results += nbkern.matmul(cut(a, SHORT), b, epilogue=amplified)
    np.testing.assert_array_equal(dask.compute(*results, scheduler="sync"), [2 * a @ b, 3 * a @ b])


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,kj->ik", [(6, 36), (10, 36)]),
        full("ij,jk,kl->il", [(6, 20), (20, 20), (20, 5)]),
        full("ijk,jkl", [(3, 12, 20), (12, 20, 5)]),
        full("ii,ij->j", [(20, 20), (20, 3)]),
        full("ij,jk->ik", [(6, 1), (36, 5)]),
        full("ij->", [(6, 36)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("terms", [SHORT, LONG])
def test_einsum(subscripts, shapes, terms):
    rng = np.random.default_rng(0)
    operands = [random_array(rng, shape, np.float16) for shape in shapes]
    result = nbkern.einsum(subscripts, cut(operands[0], terms), *operands[1:])
    assert_contraction(computed(result), subscripts, operands, roundings=len(operands) - 1)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(20))
def test_random_contractions(seed):
    rng = np.random.default_rng(seed)
    subscripts, shapes = draw_contraction(rng, (0, 1, 1, *[2, 3, 6] * 6))
    operands = [random_array(rng, shape, np.int32) for shape in shapes]
    result = nbkern.einsum(subscripts, *(cut_at_random(rng, np.asarray(it), 3) for it in operands))
    assert_contraction(computed(result), subscripts, operands)


def test_einsum_takes_sublists():
    a, b = matrices(b_shape=(10, 36))
    assert_product(computed(nbkern.einsum(cut(a, SHORT), [..., 7], b, [9, 7], [..., 9])), a, b.T)
    assert_product(computed(nbkern.einsum(cut(a, SHORT), [0, 7], b, [9, 7])), a, b.T)


@pytest.mark.parametrize("kind", ["host", full("device"), CUPY])
@pytest.mark.parametrize(("largest", "softmax"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("terms", [SHORT, LONG])
def test_topk_breaks_ties_and_ranks_nan_over_chunks_narrower_than_k(terms, largest, softmax, kind):
    a, b = topk.small_integers((3, 24, 36), most=1)
    bias = np.zeros(24, np.float32)
    bias[[2, 11, 20]] = -np.inf if softmax else np.nan
    left, right = cut(a, (3, terms), kind), cut(b, (terms, (2, 0, 2, 8, 2, 8, 2)))
    values, indices = computed(*nbkern.gemm_topk(left, right, 5, bias=bias, largest=largest, softmax=softmax))
    topk.assert_exact(values, indices, a.astype(np.float32) @ b + bias, largest, softmax)


@pytest.mark.full
@pytest.mark.parametrize("terms", [SHORT, LONG])
@pytest.mark.parametrize(
    ("rows", "k", "dtype"),
    [((2, 4), 24, np.float16), ((), 1, np.float16), ((0,), 3, np.float16), ((4,), 3, np.float64)],
    ids=str,
)
def test_topk_with_an_epilogue(rows, k, dtype, terms):
    @nbkern.epilogue
    def distance(acc, squares: nbkern.PerColumn):
        return abs(squares - 2 * acc)

    a, b = (np.round(it) for it in matrices((*rows, 36), (36, 24), dtype))
    squares = (b * b).sum(0)
    best = nbkern.gemm_topk(cut(a, terms), b, k, bias=1.0, epilogue=distance(squares=cut(squares, 8)), largest=False)
    assert best[0].dtype == np.promote_types(dtype, np.float32)
    topk.assert_exact(*computed(*best), abs(squares - 2 * (a.astype(np.float64) @ b + 1)), largest=False)
