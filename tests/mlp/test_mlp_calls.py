"""Which way a call of `mlp` takes, the way through two products, and refusals."""

import numpy as np
import pytest
from support.checking import bfloat16, kernels_of
from support.dry_runs import phantom
from support.marks import full
from support.mlp import FUSED, check, mlp_call

import nbkern
from nbkern.ops.layers import functions
from nbkern.ops.mlp.planner import MlpKeywords, plan_mlp
from nbkern.plan import dtypes
from nbkern.plan.card import A100, H100, T4
from nbkern.plan.layout import Layout
from nbkern.plan.program import Request

WIDTHS = 40, 72, 56


def planned(rows, widths, dtype=dtypes.bfloat16, card=H100, arch="auto", x_strides=None):
    inputs, hidden, outputs = widths
    x, *weights = (Layout.contiguous(it, dtype) for it in ((*rows, inputs), (hidden, inputs), (outputs, hidden)))
    x = Layout(x.shape, x_strides or x.strides, dtype)
    settings = MlpKeywords(None, False, functions.linear("relu"))
    return plan_mlp(Request((x, *weights), None, False, card, arch, settings, ("x", "weight0", "weight1")))


@pytest.mark.parametrize(
    ("rows", "widths"),
    [((500_000,), (64, 64, 64)), ((100, 5000), (256, 256, 256)), ((500_000,), (256, 1024, 256)), ((1,), (64, 64, 64))],
)
def test_what_is_fused_needs_one_launch_and_no_scratch(rows, widths):
    program = planned(rows, widths)
    assert ([it.purpose for it in program.launches], program.scratch) == (["run both layers"], ())
    assert "one fused kernel" in program.reasons[0]


@pytest.mark.parametrize(
    ("changes", "reason", "path"),
    [
        ({"card": A100}, "only the sm90 path", "sm80"),
        ({"card": T4, "dtype": dtypes.float16}, "only the sm90 path", "portable"),
        ({"arch": "sm80"}, "only the sm90 path", "sm80"),
        ({"dtype": dtypes.float64}, "not float64", "sm90"),
        ({"widths": (264, 256, 64)}, "256 inputs and 256 outputs at most", "sm90"),
        ({"widths": (64, 256, 264)}, "256 inputs and 256 outputs at most", "sm90"),
        ({"rows": (128,), "widths": (256, 4096, 256)}, "so few rows", "sm90"),
        ({"rows": (1000,), "widths": (48, 192, 48)}, "so few rows", "sm90"),
        ({"rows": (500, 999), "x_strides": (128_000, 128, 2)}, "leading axes", "sm90"),
    ],
)
def test_anything_else_is_two_products_and_says_why(changes, reason, path):
    program = planned(**{"rows": (500_000,), "widths": (64, 256, 64)} | changes)
    assert [it.purpose for it in program.launches].count("multiply") == 2
    assert "two products" in program.reasons[0] and reason in program.reasons[0]
    assert program.path == path


@pytest.mark.parametrize(
    ("arch", "dtype", "widths"),
    [
        ("sm80", bfloat16, WIDTHS),
        full("sm90", bfloat16, (264, 72, 56)),
        full("sm90", np.float32, WIDTHS),
        full("sm80", np.float64, WIDTHS),
        full("portable", bfloat16, (37, 71, 3)),
    ],
    ids=str,
)
def test_two_products_give_the_bits_of_two_linears(device, arch, dtype, widths):
    call = mlp_call((2, 70), widths, dtype)
    x, weight0, weight1, bias0, bias1, residual = call.arrays.values()
    with nbkern.options(arch=arch):
        _, got = check(device, call, fused=False, layouts=dict.fromkeys([*call.arrays, "out"], "contiguous"))
        hidden = nbkern.linear(x, weight0, bias0, activation="relu")
        np.testing.assert_array_equal(got, nbkern.linear(hidden, weight1, bias1, residual=residual))


@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm90", "sm80", "portable"])
def test_float16_keeps_its_precision_where_most_hidden_values_would_overflow(device, arch):
    rng = np.random.default_rng(0)
    shapes_and_sizes = ((140, 40), 300), ((200, 40), 300), ((56, 200), 1e-4)
    x, weight0, weight1 = ((size * rng.standard_normal(shape)).astype(np.float16) for shape, size in shapes_and_sizes)
    with nbkern.options(arch=arch):
        assert nbkern.explain(nbkern.mlp, x, weight0, weight1).path == arch
        got = nbkern.mlp(x, weight0, weight1)
    hidden, second = np.maximum(x.astype(np.float64) @ weight0.T, 0), weight1.T.astype(np.float64)
    assert (np.abs(got - hidden @ second) <= 2**-10 * (hidden @ np.abs(second))).all()


@pytest.mark.full
def test_tf32_is_passed_on(device):
    report, _ = check(device, mlp_call((140,), WIDTHS, np.float32), fused=False, tf32=True)
    assert sum(".tf32" in launch.ptx and "mma" in launch.ptx for launch in report.launches) == 2


@pytest.mark.full
def test_leading_axes_that_do_not_merge(device):
    call = mlp_call((3, 70), WIDTHS)
    check(device, call.but(residual=call.operands["residual"][0]), fused=False)


@pytest.mark.full
@pytest.mark.parametrize("widths", [(0, 72, 56), (40, 0, 56)], ids=str)
def test_a_sum_of_no_terms_is_zero(device, widths):
    check(device, mlp_call((5,), widths), fused=False)


@pytest.mark.parametrize(("rows", "outputs"), [((0,), 56), ((3, 0), 56), ((5,), 0)])
def test_an_empty_result_launches_nothing(device, rows, outputs):
    call = mlp_call(rows, (40, 72, outputs))
    assert call.run().shape == (*rows, outputs)
    assert not call.explain().launches


@pytest.mark.parametrize("arch", ["sm90", full("sm80"), full("portable")])
def test_a_hidden_value_beyond_float16_still_gives_the_result_that_fits(device, arch):
    """Rows overflow in the first step, in a later one, in both or never. Every number here is exact."""
    x, weight0, weight1 = (np.zeros(shape, np.float16) for shape in ((64, 16), (136, 16), (16, 136)))
    x[:5, :3] = (256, 0, 3), (0, 4096, 3), (256, 4096, 3), (255, 0, 3), (np.inf, 0, 3)
    weight0[[0, 130, 1, 70], [0, 1, 2, 2]] = 256, 1024, 1, 2
    weight1[:4, [0, 130, 1, 70]] = np.diag([2**-8, 2**-10, 1, 1])
    with nbkern.options(arch=arch, sms=1):
        assert (FUSED in kernels_of(nbkern.explain(nbkern.mlp, x, weight0, weight1))) == (arch == "sm90")
        got = nbkern.mlp(x, weight0, weight1)
    assert got[:4, :4].tolist() == [[256, 0, 3, 6], [0, 4096, 3, 6], [256, 4096, 3, 6], [255, 0, 3, 6]]
    assert not np.isfinite(got[4]).any() and not got[5:].any()


@pytest.mark.full
def test_pytorch_tensors(device):
    torch = pytest.importorskip("torch")
    call = mlp_call((2, 40), WIDTHS)
    place = "cuda" if device == "gpu" else "cpu"
    got = call.moved(lambda x: torch.from_numpy(x.astype(np.float32)).to(place, torch.bfloat16)).run()
    assert (got.dtype, got.device.type) == (torch.bfloat16, place)
    call.assert_gives(got.cpu().float().numpy().astype(bfloat16))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": ()}, ValueError, "x is a scalar"),
        ({"weight0": (40, 72)}, ValueError, r"weight0 has shape \(40, 72\); with x \(5, 40\), .* \(hidden, 40\)"),
        ({"weight0": (40,)}, ValueError, "weight0 has shape"),
        ({"weight0": (1, 72, 40)}, ValueError, "weight0 has shape"),
        ({"weight1": (56, 71)}, ValueError, r"weight1 has shape \(56, 71\); .* must be \(outputs, 72\)"),
        ({"bias0": (56,)}, ValueError, r"bias0 has shape \(56,\); .* must be \(72,\)"),
        ({"bias1": (72,)}, ValueError, r"bias1 has shape \(72,\); .* must be \(56,\)"),
        ({"bias1": ()}, ValueError, r"bias1 has shape \(\)"),
        ({"residual": (5, 40)}, ValueError, r"residual has shape \(5, 40\)"),
        ({"out": (5, 72)}, ValueError, r"out has shape \(5, 72\)"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'"),
        ({"tf32": "yes"}, ValueError, "tf32 is"),
        ({"dtype": np.int32}, TypeError, "int32"),
        ({"weight1": np.ones((56, 72), np.complex64), "out": np.ones((5, 56), np.complex64)}, TypeError, "real float"),
        ({"bias0": np.ones(72, np.complex64)}, TypeError, "bias0 has dtype complex64"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_bad_input_is_refused_by_name_and_changes_nothing(device, changes, error, message):
    given = {name: np.ones(it, np.float16) if isinstance(it, tuple) else it for name, it in changes.items()}
    out = given.pop("out", np.ones((5, 56), np.float16))
    with pytest.raises(error, match=message):
        mlp_call((5,), WIDTHS, np.float16).run(**given, out=out)
    assert (out == 1).all()


def test_too_many_rows_are_refused():
    with nbkern.options(device="emulator"), pytest.raises(ValueError, match="at most"):
        nbkern.mlp(phantom(2**31, 64), phantom(64, 64), phantom(64, 64))
