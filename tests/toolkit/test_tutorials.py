"""The tutorials run and use only what is public, and the manual names all of that."""

import ast
import runpy

import numpy as np
import pytest
from support.arrays import Guarded, place_of
from support.cards import assert_clean
from support.checking import assert_product, random_array
from support.toolkit import TUTORIALS, tutorial

import nbkern
from nbkern import tile
from nbkern.launch import cache
from nbkern.launch.cache.fingerprint import fingerprint
from nbkern.ops.kernel import LaunchableKernel
from nbkern.plan.card import H100
from nbkern.tile import intrinsics

EACH = pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)


@EACH
def test_a_tutorial_passes_its_own_checks(device, capsys, path):
    names = runpy.run_path(str(path), run_name="__main__")
    assert "with NumPy" in capsys.readouterr().out
    kernels = [it for it in names.values() if isinstance(it, LaunchableKernel)]
    assert kernels and all(fingerprint(it.__wrapped__) for it in kernels)  # else each process would compile it


@EACH
def test_a_tutorial_uses_only_public_names(path):
    public = {"nbkern": nbkern.__all__, "tile": tile.__all__, "intrinsics": intrinsics.__all__}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nbkern"):
            assert ast.unparse(node) in ("from nbkern import tile", "from nbkern.tile import intrinsics")
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert node.attr in public.get(ast.unparse(node.value), [node.attr])


def test_the_hopper_gemm_is_under_50_lines():
    assert TUTORIALS[3].read_text().partition("\n\n\nif __name__")[0].count("\n") + 1 < 50


def test_the_hopper_gemm_loses_nothing_to_ptxas(monkeypatch):
    images, get_image = [], cache.get_image
    monkeypatch.setattr(cache, "get_image", lambda *args: images.append(get_image(*args)) or images[-1])
    a, b, c = np.zeros((3, 256, 256), np.float16)
    with nbkern.options(device="emulator"):
        report = nbkern.explain(tutorial(4)["matmul"], a, b, c, c.shape)
    assert_clean(images[-1], H100)
    assert all(word in report.ptx for word in ("m64n256k16", "multicast::cluster", "setmaxnreg", "bulk_group"))


@pytest.mark.parametrize(
    ("shape", "layouts"),
    [
        ((130, 264, 72), ("padded", "padded", "padded")),
        ((520, 259, 70), ("transposed", "reversed", "padded")),  # TMA would write into the result's padding
        pytest.param((1, 1, 1), ("misaligned", "byte_swapped", "stepped"), marks=pytest.mark.full),
        pytest.param((4096, 4096, 4096), ("contiguous",) * 3, marks=pytest.mark.gpu),
    ],
)
def test_the_hopper_gemm_takes_any_layout(device, shape, layouts):
    (m, n, k), rng = shape, np.random.default_rng(0)
    a, b = random_array(rng, (m, k), np.float16), random_array(rng, (k, n), np.float16)
    left, right = Guarded.holding(a, layouts[0]), Guarded.holding(b, layouts[1])
    out = Guarded((m, n), "float16", layouts[2])
    with nbkern.options(seed=m):
        tutorial(4)["matmul"](left.array, right.array, out.array, (m, n))
    assert place_of(out.array) == device
    assert_product(out.read(), a, b)
    left.assert_untouched()
