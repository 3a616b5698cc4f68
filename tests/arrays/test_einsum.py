"""einsum and tensordot mean what NumPy's do, and copy only what a GEMM cannot take as it lies."""

from functools import partial

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded, place_of
from support.cards import CARDS, H100, assert_clean, assert_compiles_cleanly, unfilled
from support.checking import bfloat16, random_array
from support.contractions import assert_contraction, draw_contraction
from support.dry_runs import phantom
from support.frameworks import FOREIGN, WITH_ALLOCATORS, everywhere, framework
from support.marks import full

import nbkern
from nbkern import GemmConfig
from nbkern.launch import cache
from nbkern.launch.call import Call
from nbkern.ops.arrays import contractions
from nbkern.ops.arrays.contractions import order


def check(device, subscripts, operands, layouts=None, result=None, **keywords):
    """The last of the layouts is the result's. Gives `explain`'s report."""
    *layouts, last = layouts or ["contiguous"] * (len(operands) + 1)
    placed = list(map(Guarded.holding, operands, layouts))
    shape = np.einsum(subscripts, *(np.empty(it.shape, bool) for it in operands)).shape
    out = Guarded(shape, result or operands[0].dtype, last)
    call = partial(nbkern.einsum, subscripts, *(it.array for it in placed), out=out.array, **keywords)
    assert call() is out.array and place_of(out.array) == device
    assert_contraction(out.read(), subscripts, operands, roundings=2 * len(operands) - 2)
    for it in placed:
        it.assert_untouched()
    return nbkern.explain(call)


def operands_of(subscripts, lengths, dtypes):
    rng, terms = np.random.default_rng(0), subscripts.partition("->")[0].split(",")
    dtypes = dtypes if isinstance(dtypes, tuple) else [dtypes] * len(terms)
    shapes = [[lengths[letter] for letter in term] for term in terms]
    return [np.asarray(random_array(rng, *pair)) for pair in zip(shapes, dtypes, strict=True)]


SMALL = {"i": 3, "j": 5, "k": 7, "l": 2, "b": 3, "z": 0}


@pytest.mark.parametrize(
    "subscripts", ["ij,jk", "kj,ji", "ii", "ii->i", "iij,jk->ki", ",ij", "ij,jk,kl", "iz,zk", "ij,jz", "ij,jk->k", ""]
)
def test_as_numpy(device, subscripts):
    check(device, subscripts, operands_of(subscripts, SMALL, np.float32))


@pytest.mark.parametrize("seed", [0, *map(full, range(1, 20))])
def test_random_contractions(device, monkeypatch, seed):
    if seed % 2:  # so that at these sizes too, modes of M and N become batch axes
        monkeypatch.setattr("nbkern.ops.arrays.contractions.folding.SHORTEST_SIDE", 2)
    rng = np.random.default_rng(seed)
    for _ in range(6):
        subscripts, shapes = draw_contraction(rng)
        operands = [random_array(rng, shape, np.float64 if seed else np.float32) for shape in shapes]
        check(device, subscripts, operands, list(rng.choice(LAYOUTS, len(shapes) + 1)) if seed else None)


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtypes", "result"),
    [
        *((it, None) for it in (bool, np.int8, np.uint64, np.float16, bfloat16, np.complex64)),
        (bool, np.int32),
        (np.int8, np.int32),
        (np.float32, np.complex64),
        ((np.int8, np.float32, np.complex64), np.complex64),
    ],
)
def test_every_kind_of_step_in_every_kind_of_type(device, dtypes, result):
    for subscripts in "ijb,jk,kl->li", "ij,j,i->ij":
        check(device, subscripts, operands_of(subscripts, SMALL, dtypes), result=result)
    for subscripts in "ij->i", "ij->ji":
        check(device, subscripts, operands_of("ij,j,i", SMALL, dtypes)[:1], result=result)


@pytest.mark.parametrize("path", ["sm90", full("sm80"), full("portable")])
def test_heads_are_multiplied_where_they_lie(device, path):
    subscripts = "qhd,khd->hqk"
    operands = operands_of(subscripts, {"q": 70, "k": 40, "h": 2, "d": 32}, np.float16)
    with nbkern.options(arch=path):
        report = check(device, subscripts, operands)
    assert (report.path, len(report.launches), report.scratch) == (path, 1, ())


@pytest.mark.full
@pytest.mark.parametrize("subscripts", ["mak,kn->amn", "amk,kbn->bnam", "kma,nk->amn", "kml,lnk->mn", "mka,kna->mna"])
def test_modes_that_do_not_fold(device, subscripts):
    lengths = {"m": 72, "n": 64, "k": 16, "l": 3, "a": 2, "b": 3}
    assert check(device, subscripts, operands_of(subscripts, lengths, bfloat16)).path == "sm90"


def nests(report):
    """K, and the result."""
    return tuple(any(it.startswith(f"{name} runs over two axes") for it in report.reasons) for name in ("K", "M or N"))


NESTED = {"h": 3, "d": 120, "i": 11, "c": 13, "j": 7, "e": 24, "b": 2}


@pytest.mark.parametrize("path", ["sm90", full("sm80")])
def test_k_and_the_result_may_each_run_over_two_axes(device, path):
    subscripts = "hicd,hdje->ijce"
    with nbkern.options(arch=path):
        report = check(device, subscripts, operands_of(subscripts, NESTED, np.float16))
    assert (report.path, len(report.launches), report.scratch, nests(report)) == (path, 1, (), (True, True))


@pytest.mark.full
@pytest.mark.parametrize(
    ("subscripts", "keywords", "nested"),
    [
        ("bhicd,bdhje->bjeic", {}, (True, False)),
        ("dhje,hkd->jek", {"config": GemmConfig(schedule="split_k", tile=(128, 128))}, (True, False)),
        ("dhje,hkd->jek", {"config": GemmConfig(schedule="cluster_split_k", splits=2)}, (True, False)),
        ("hjed,hkd->jek", {"config": GemmConfig(tile=(128, 256), cluster=(2, 1), swap=True)}, (True, False)),
        ("bdje,bicd->jbice", {"result": np.float32}, (False, True)),
        ("icd,bdje->ibjce", {"config": GemmConfig(tile=(128, 256), cluster=(1, 2))}, (False, True)),
        ("icd,dje->ijce", {"config": GemmConfig(tile=(64, 32))}, (False, True)),
        ("icd,dje->ijce", {"config": GemmConfig(swap=True)}, (False, False)),
        ("icd,dje->ijce", {"config": GemmConfig(splits=2)}, (False, False)),
    ],
)
def test_nesting_with_other_kernels(device, subscripts, keywords, nested):
    operands = operands_of(subscripts, NESTED | {"k": 72}, bfloat16)
    assert nests(check(device, subscripts, operands, **keywords)) == nested


@pytest.mark.full
@pytest.mark.parametrize("seed", range(6))
def test_random_orders_of_axes_that_may_nest(device, seed):
    rng, seen = np.random.default_rng(seed), set()
    for _ in range(8):
        lengths = {"b": 2, "h": 2, "i": 5, "j": 6} | dict(zip("cde", rng.choice([16, 24, 64, 120], 3), strict=True))
        lengths["d"] = max(lengths["d"], 64)
        terms = ("bh", "ic", "d"), ("bh", "d", "je"), ("bij", "c", "e")
        subscripts = "{},{}->{}".format(
            *("".join(map(str, [*rng.permutation([*it]), *rng.permutation(rest)])) for it, *rest in terms)
        )
        layouts = list(rng.choice(["contiguous", "padded"], 3))
        with nbkern.options(arch=["sm90", "sm80"][seed % 2]):
            seen.add(nests(check(device, subscripts, operands_of(subscripts, lengths, np.float16), layouts)))
    assert all(map(any, zip(*seen, strict=True)))


@pytest.mark.full
@pytest.mark.parametrize("subscripts", ["hid,hdj->ij", "icd,dje->ijce", "hdic,hjed->ijce"])
def test_every_hopper_tile_on_offer_has_the_registers_to_nest(subscripts):
    lengths = {"c": 32, "e": 32}
    offered = planned(subscripts, **lengths).launches[0].kernel.siblings()
    kernels = [it for it in offered if it.builder.endswith("sm90:build")]
    assert len(kernels) > 15
    for spec in kernels:
        assert_clean(cache.get_image(spec, H100.target, False), H100)


def is_weighted(report):
    return any("weights the product" in it for it in report.reasons)


FORMS = {"b": 150, "i": 72, "j": 88, "o": 3, "h": 2, "l": 5}


@pytest.mark.parametrize(
    ("subscripts", "path"),
    [
        ("bi,oij,bj->bo", "sm90"),
        full("bi,oij,bj->bo", "sm80"),
        *(full(it, "sm90") for it in ("bi,ij,bj->b", "jb,oji,ib->ob", "hbi,hoij,hbj->hbo", "bi,ij,bjl->b")),
    ],
)
def test_a_bilinear_form_stores_no_product(device, subscripts, path):
    with nbkern.options(arch=path):
        report = check(device, subscripts, operands_of(subscripts, FORMS, bfloat16))
    assert report.path == path and is_weighted(report) and not report.config.swap


@pytest.mark.full
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_bilinear_form_of_any_strides(device, layout):
    subscripts = "bi,oij,bj->bo"
    check(device, subscripts, operands_of(subscripts, FORMS, np.float16), [layout] * 4, np.float32)


@pytest.mark.parametrize("subscripts", ["ij,jk,kl", full("ij,jk,ik->ik"), full("ij,ij,jk->ik")])
@pytest.mark.parametrize("scale", [2.0**10, 2.0**-14])
def test_an_intermediate_may_leave_the_range_of_float16(device, subscripts, scale):
    a, c = np.full((4, 4), scale, np.float16), np.full((4, 4), 1 / scale, np.float16)
    expected = np.einsum(subscripts, *(it.astype(np.float64) for it in (a, a, c)))
    np.testing.assert_array_equal(nbkern.einsum(subscripts, a, a, c), expected.astype(np.float16), strict=True)


def planned(subscripts, **lengths):
    """With no kernel compiled."""
    terms = subscripts.partition("->")[0].split(",")
    operands = tuple(phantom(*(lengths.get(letter, 128) for letter in term)) for term in terms)
    operation = contractions._einsum_of(len(terms))
    with nbkern.options(device="emulator"):
        call = Call(operation, operation.input_names, operands, None, (subscripts, None, False, None), {}, None)
    return operation.planner(call.request)


@pytest.mark.parametrize(
    ("subscripts", "lengths", "launches"),
    [
        ("ij,jk->ki", {}, "multiply"),
        ("bhqk,bkhd->bqhd", {}, "multiply"),
        ("abkl,klcd->abcd", {"k": 2}, "multiply"),
        ("akb,kc->acb", {}, "multiply"),  # `a` is a batch axis, along which the second operand is broadcast
        ("iij,jk->ik", {}, "multiply"),
        ("akb,kc->acb", {"b": 8}, "permute multiply permute"),
        ("akb,kc->acb", {"b": 8, "c": 1024}, "permute multiply"),  # a result that fills the card is nested
        ("sic,sjd->ijcd", {"c": 32, "d": 32}, "multiply"),
        ("sic,sjd->ijcd", {"c": 32, "d": 4}, "multiply permute"),
        ("bhsd,hdm->bsm", {}, "multiply"),
        ("bhsd,hdm->bsm", {"d": 120}, "multiply"),
        ("bhsd,hdm->bsm", {"d": 72}, "permute multiply"),
        ("akl,lkc->ac", {"k": 8, "l": 8, "a": 4096}, "permute multiply"),
        ("akb,kc->bca", {}, "permute multiply"),
        ("abc,ai,bj,ck->ijk", {}, "multiply multiply multiply"),
        ("bij,bjk,bkl->bli", {}, "multiply multiply"),
        ("ij,jk->k", {}, "reduce multiply"),
    ],
)
def test_only_what_does_not_fold_is_copied(subscripts, lengths, launches):
    assert " ".join(it.purpose.split()[0] for it in planned(subscripts, **lengths).launches) == launches


@pytest.mark.parametrize("thin", "il")
def test_the_order_keeps_intermediates_small_and_is_remembered(thin):
    assert planned("ij,jk,kl", **{thin: 8}).scratch == (8 * 128 * 2,)
    searches = order._steps.cache_info().misses
    planned("ij,jk,kl", **{thin: 8, "j": 136})
    assert order._steps.cache_info().misses == searches


def test_ellipses_broadcasting_and_sublists(device):
    a, b = (random_array(np.random.default_rng(0), shape, np.float32) for shape in ((2, 1, 3, 5), (4, 5, 7)))
    for got in (
        nbkern.einsum("...ij, ...jk", a, b),
        nbkern.einsum(a, [..., 0, 30], b, [..., 30, 27]),
        nbkern.einsum(a, (..., 5, 1), b, (..., 1, np.int64(2)), (..., 5, 2)),
    ):
        assert type(got) is np.ndarray and got.dtype == np.float32
        assert_contraction(got, "...ij,...jk", (a, b))


@pytest.mark.parametrize("axes", [1, 2, (0, 1), ([-1, 1], np.array([1, 0])), full(0)])
def test_tensordot_and_numpy_s_own_functions(device, axes):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 3, 3, 3)).astype(np.float32)
    x, y = map(nbkern.to_device, (a, b))
    np.testing.assert_array_equal(nbkern.to_host(np.tensordot(x, y, axes)), np.tensordot(a, b, axes), strict=True)
    np.testing.assert_array_equal(nbkern.to_host(np.einsum("ij,jk", x[0], y[0], optimize=True)), a[0] @ b[0])


def test_out_may_be_an_operand_and_a_call_may_be_captured(device):
    a = np.arange(9, dtype=np.float32).reshape(3, 3)
    x = nbkern.to_device(a)
    graph = nbkern.capture(lambda: nbkern.einsum("ij,jk,kl->li", x, x, x, out=x))
    graph()
    np.testing.assert_array_equal(nbkern.to_host(x), (a @ a @ a).T)


@pytest.mark.parametrize("name", everywhere(*WITH_ALLOCATORS, *FOREIGN))
def test_each_framework(device, name):
    kind, operands = framework(name), operands_of("ij,jk,kl", SMALL, np.float32)
    got = nbkern.einsum("ij,jk,kl", *map(kind.put, operands))
    assert isinstance(got, kind.result_type)
    assert_contraction(kind.get(got), "ij,jk,kl", operands)


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_each_card(card):
    def call():
        return nbkern.einsum("akbs,kc->bca", unfilled((128, 64, 128, 8), "float16"), unfilled((64, 128), "float16"))

    def chain():
        return nbkern.einsum(
            "akb,kc,cd->bda", unfilled((128,) * 3, "bfloat16"), *[unfilled((128, 128), "bfloat16")] * 2
        )

    def nested():
        a, b = unfilled((4, 64, 32, 64), "float16"), unfilled((4, 64, 64, 32), "float16")
        return nbkern.einsum("hicd,hdje->ijce", a, b)

    for it in call, chain, nested:
        assert_compiles_cleanly(card, it)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("einsum('ij,jk', x)", ValueError, "'ij,jk', which is for 2 operands, but 1"),
        ("einsum('i', x)", ValueError, r"names 1 axes of operands\[0\].*\(3, 4\)"),
        ("einsum('ijk...', x)", ValueError, "names 3 axes"),
        ("einsum('i1', x)", ValueError, "stray '1'"),
        ("einsum('i..', x)", ValueError, r"stray '\.'"),
        ("einsum('ij->i->', x)", ValueError, "stray '-'"),
        ("einsum('...i...', x)", ValueError, "only one ellipsis"),
        ("einsum('...i->i', x)", ValueError, "the result needs one too"),
        ("einsum('ij->k', x)", ValueError, "'k', which no operand has"),
        ("einsum('ij->ii', x)", ValueError, "'i' twice"),
        ("einsum('ii', x[:1])", ValueError, "subscript 'i' has length 4, and also 1"),
        ("einsum('ij,jk', x, x)", ValueError, r"operands\[1\].*subscript 'j' has length 3, and also 4"),
        ("einsum('...,...', x, x.T)", ValueError, r"axis -2 of '\.\.\.'"),
        ("einsum(x, [0, 52])", ValueError, "from 0 to 51"),
        ("einsum(x, 'ij')", TypeError, "list of integers"),
        ("einsum(','.join(['ij'] * 65), *[x] * 65)", ValueError, "65 operands, and 64 is the most"),
        ("einsum(x)", TypeError, "subscripts is a DeviceArray"),
        ("einsum('ij,', x, None)", TypeError, r"operands\[1\] is a NoneType"),
        ("einsum('ij->ji', x, out=x)", ValueError, "out has shape"),
        ("einsum('ij', x, dtype='int32')", TypeError, "cannot hold"),
        ("einsum('ij', x, tf32='yes')", ValueError, "tf32"),
        ("einsum('i,i', *[np.broadcast_to(np.float32(1), 2**31)] * 2)", ValueError, "at most"),
        ("tensordot(x, x, 1)", ValueError, r"a's axes \(1,\) must have the lengths of b's axes \(0,\)"),
        ("tensordot(x, x[:1], (0, 0))", ValueError, "must have the lengths"),
        ("tensordot(x, x, 3)", np.exceptions.AxisError, "axes"),
        ("tensordot(x, x, ([0, 0], [0, 0]))", ValueError, "repeated axis"),
        ("tensordot(x, x, -1)", ValueError, "axes is -1"),
        ("tensordot(x, x, 1.0)", TypeError, "axes is 1.0"),
    ],
)
def test_refusals(device, call, error, message):
    x = Guarded.holding(np.ones((3, 4), np.float32))
    with pytest.raises(error, match=message):
        eval(f"nbkern.{call}", {"nbkern": nbkern, "np": np, "x": x.array})
    x.assert_untouched()
