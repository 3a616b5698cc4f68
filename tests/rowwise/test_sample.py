"""`sample` against the distribution that sorting gives in float64."""

import math

import numpy as np
import pytest
from support.arrays import LAYOUTS, Guarded
from support.checking import bfloat16, kernels_of
from support.marks import full
from support.rowwise import assert_possible, distribution, run

import nbkern
from nbkern import sample
from nbkern.runtime.devices import choose_device
from nbkern.runtime.options import current_options

FLAT = 1e30  # a temperature at which all that is kept is equally likely


def normal(*shape, dtype=np.float32, seed=0):
    return (2 * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def draws(row, count, **keywords):
    return sample(np.broadcast_to(row, (count, len(row))), **{"seed": 1} | keywords)


def chi_squared_z(tokens, shares):
    """Pearson's statistic as a normal score, by Wilson and Hilferty. Rare tokens are pooled until 5 are expected."""
    counts, pools = np.bincount(tokens, minlength=len(shares)), [np.zeros(2)]
    assert not counts[shares == 0].any()
    for token in np.argsort(shares):
        if pools[-1][1] >= 5:
            pools.append(np.zeros(2))
        pools[-1] += counts[token], shares[token] * len(tokens)
    seen, expected = np.transpose(pools)
    freedom = len(seen) - 1
    variance = 2 / (9 * freedom)
    return ((((seen - expected) ** 2 / expected).sum() / freedom) ** (1 / 3) - 1 + variance) / math.sqrt(variance)


@pytest.mark.parametrize(
    "keywords",
    [
        {"temperature": 1.5, "top_k": 12, "top_p": 0.7},
        *map(full, [{}, {"temperature": 0.6}, {"top_k": 3}, {"top_p": 0.4}, {"top_k": 300, "top_p": 0.9}]),
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [120, full(500), pytest.param(1_000_000, marks=pytest.mark.gpu)])
def test_frequencies_pass_a_chi_squared_test(device, keywords, count):
    row = normal(1000, seed=3)
    with nbkern.options(time_limit=math.inf):
        tokens = draws(row, count, **keywords)
    shares = distribution(row, **keywords)
    assert chi_squared_z(tokens, shares) < 3.1  # a thousandth of fair samples fail
    assert chi_squared_z(tokens, shares**3 / (shares**3).sum()) > 3.1  # and it can tell another temperature


@pytest.mark.parametrize("varied", ["seed", full("offset")])
def test_each_seed_and_offset_gives_a_draw_of_its_own(device, varied):
    row, values = np.zeros(1000, np.float32), [0, 1, 2, 2**32, 2**63, 2**64 - 1]
    assert len({int(sample(row, **{"seed": 7, varied: value})) for value in values}) == len(values)


@pytest.mark.parametrize(
    ("length", "dtype", "ks"),
    [(3000, np.float32, [12, 700]), full(3000, bfloat16, [1, 2, 13]), full(140_000, np.float16, [274, 275])],
)
def test_top_k_cuts_exactly_and_ties_go_to_the_lower_index(device, length, dtype, ks):
    """Where k are kept and equally likely, `top_p` keeps only the best up to 1 / k, and the second from there on."""
    row = np.round(normal(length) * 4).astype(dtype)
    for k in ks:
        best = np.argsort(-row.astype(np.float64), kind="stable")[: min(k, 2)]
        below, above = (draws(row, 6, temperature=FLAT, top_k=k, top_p=1 / max(k + by, 1)) for by in (0.5, -0.5))
        assert {*below} == {best[0]} and {*above} == {*best}


def test_equal_logits_are_kept_from_the_start(device):
    row = np.float32([0.0, -0.0] * 300)
    assert {*draws(row, 16, top_k=3)} == {0, 1, 2}
    assert {*draws(row, 12, top_k=4, top_p=0.5)} == {0, 1}  # two reach it exactly


@pytest.mark.parametrize("keywords", [{}, {"top_k": 5}, {"top_p": 0.5}, {"temperature": FLAT}], ids=str)
def test_all_but_one_logit_are_masked(device, keywords):
    logits = np.full((3, 1000), -np.inf, np.float32)
    logits[range(3), [0, 517, 999]] = [-3e38, 0, 3e38]
    assert sample(logits, seed=1, **keywords).tolist() == [0, 517, 999]


@pytest.mark.parametrize(
    "keywords", [{"top_p": 1e-9}, {"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}], ids=str
)
def test_the_narrowest_cuts_give_the_argmax(device, keywords):
    logits = normal(3, 1000)
    np.testing.assert_array_equal(sample(logits, seed=1, **keywords), logits.argmax(1))


def test_the_widest_cuts_are_none(device):
    logits = normal(4, 1000)
    for keywords in ({"top_k": 1000}, {"top_k": 10**30}, {"top_p": 1}):
        np.testing.assert_array_equal(sample(logits, seed=1, **keywords), sample(logits, seed=1))


def test_a_row_with_no_distribution_gives_its_argmax(device):
    logits = normal(4, 1000)
    logits[0], logits[1, [300, 800]], logits[2, [5, 700, 900]] = -np.inf, np.inf, [np.inf, -np.nan, np.nan]
    tokens = sample(logits, seed=1, top_k=9, top_p=0.9)
    assert tokens[:3].tolist() == [0, 300, 700] and tokens[3] == draws(logits[3], 4, top_k=9, top_p=0.9)[3]


def test_a_draw_depends_only_on_its_own_row(device):
    logits, rng = normal(2, 3, 600), np.random.default_rng(1)
    keywords = {"seed": rng.integers(-(2**63), 2**63, (2, 3)), "offset": np.int32([[4], [9]])}
    keywords |= {"temperature": np.float32([0, 1, 2]), "top_k": np.array([[40], [2**40]]), "top_p": np.array(0.75)}
    report, tokens = run(device, sample, logits, shape=(2, 3), dtype=np.int32, out_layout="transposed", **keywords)
    assert kernels_of(report) == ["summarize", "draw"]
    for index, row in enumerate(np.ndindex(2, 3)):
        own = {name: np.broadcast_to(it, (2, 3))[row].item() for name, it in keywords.items()}
        assert draws(logits[row], index + 1, **own)[index] == tokens[row]


@pytest.mark.parametrize("layout", [it if it == "ragged" else full(it) for it in LAYOUTS])
def test_no_layout_changes_a_draw(device, layout):
    logits, keywords = normal(5, 1000), {"seed": 2, "top_k": 100, "top_p": 0.9}
    _, tokens = run(device, sample, logits, shape=(5,), dtype=np.int32, layout=layout, out_layout=layout, **keywords)
    np.testing.assert_array_equal(tokens, sample(logits, **keywords))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (128_256, bfloat16),
        full(1, np.float32),
        full(50_257, np.float16),
        full(262_144, np.float32),
        full(257, np.float64),
    ],
)
def test_any_vocabulary(device, length, dtype):
    logits = normal(2, length, dtype=dtype)
    logits[1, -1] = 50
    for keywords in ({"top_k": 50, "top_p": 0.9}, {"top_p": 0.1}):
        _, tokens = run(device, sample, logits, shape=(2,), dtype=np.int32, seed=3, **keywords)
        assert_possible(tokens, logits, **keywords)


def test_bad_keywords_on_the_device(device):
    logits = normal(6, 1000) / 9
    given = {"temperature": np.float32([-1, np.nan, 1, 1, 1, 1]), "top_p": np.float32([1, 1, 0, np.nan, 2, 1])}
    given["top_k"] = np.array([9, 9, 9, 9, 0, -(2**32) + 1])
    tokens = nbkern.to_host(sample(logits, seed=1, **{name: nbkern.to_device(it) for name, it in given.items()}))
    assert tokens.tolist() == [*logits.argmax(1)[:4], *sample(logits, seed=1)[4:]]


def test_no_rows(device):
    assert sample(np.empty((0, 3, 9)), seed=1).shape == (0, 3)


def test_a_capture_refuses_a_draw_that_every_replay_would_repeat(device, monkeypatch):
    logits, step, out = nbkern.to_device(normal(1, 1000)), nbkern.to_device(np.array(3)), Guarded((1,), np.int32)
    for _ in range(2):  # so that the call has a short way
        expected = nbkern.to_host(sample(logits, seed=1, offset=3))
    with monkeypatch.context() as patch:
        patch.setattr(type(choose_device(current_options(), {})[0]), "is_capturing", lambda *_: True)
        for keywords in ({}, {"out": out.array}, {"seed": [1]}, {"offset": np.int64(3)}, {"top_k": step}):
            with pytest.raises(ValueError, match="every replay"):
                sample(logits, **{"seed": 1, "offset": 3} | keywords)
        allowed = sample(logits, seed=1, offset=step), sample(logits, seed=1, temperature=0)
    out.assert_untouched()
    assert [nbkern.to_host(it) for it in allowed] == [expected, normal(1, 1000).argmax()]


def test_a_captured_step_draws_by_the_offset_that_it_finds(device):
    logits, step = nbkern.to_device(np.zeros((1, 1000), np.float32)), nbkern.to_device(np.array([[3]], np.int64))
    expected = [nbkern.to_host(sample(logits, seed=1, offset=offset)) for offset in (3, 9)]
    with pytest.raises(ValueError, match="every replay"):
        nbkern.capture(sample, logits, seed=1, offset=3)
    graph = nbkern.capture(sample, logits, seed=1, offset=step[0])
    first = nbkern.to_host(graph())
    nbkern.matmul([[3]], [[3]], out=step)
    assert [first, nbkern.to_host(graph())] == expected and expected[0] != expected[1]


@pytest.mark.gpu
def test_replays_of_a_graph_draw_anew(device):
    torch = pytest.importorskip("torch")
    logits, step, graph = torch.zeros(4, 128_256, device="cuda"), torch.tensor(0, device="cuda"), torch.cuda.CUDAGraph()
    sample(logits, seed=1)
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="every replay"):
            sample(logits, seed=1)
        tokens = sample(logits, seed=1, offset=step)
        step += 1
    for offset in range(3):
        graph.replay()
        assert tokens.tolist() == sample(logits, seed=1, offset=offset).tolist()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.ones((2, 0))}, ValueError, "cannot be empty"),
        ({"logits": np.float32(1)}, ValueError, r"must be \(..., vocabulary\)"),
        ({"logits": np.ones((2, 8), int)}, TypeError, "logits has dtype int64"),
        ({"seed": None}, TypeError, "seed is None"),
        ({"seed": 1.5}, TypeError, "seed is 1.5"),
        ({"offset": 2**64}, ValueError, "an integer of 64 bits"),
        ({"seed": np.ones(2)}, TypeError, "seed has dtype float64"),
        ({"temperature": -1}, ValueError, "temperature is -1"),
        ({"temperature": math.inf}, ValueError, "temperature is inf"),
        ({"temperature": [1, np.nan]}, ValueError, r"temperature\[1\] is nan"),
        ({"top_k": 0}, ValueError, "top_k is 0"),
        ({"top_k": True}, TypeError, "top_k is True"),
        ({"top_k": [3, -1]}, ValueError, r"top_k\[1\] is -1"),
        ({"top_k": [1, 2, 3]}, ValueError, r"broadcast to the rows, \(2,\)"),
        ({"top_p": 0.0}, ValueError, "top_p is 0.0"),
        ({"top_p": np.float16([0.5, 1.5])}, ValueError, r"top_p\[1\] is 1.5"),
    ],
)
def test_refusals(device, change, error, message):
    out = Guarded((2,), np.int32)
    with pytest.raises(error, match=message):
        sample(**{"logits": np.ones((2, 8)), "seed": 1, "out": out.array} | change)
    out.assert_untouched()
