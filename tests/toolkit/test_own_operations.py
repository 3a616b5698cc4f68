"""Users can make an operation as the built-in ones are made, and can run a copy of any built-in kernel as their own."""

import ast
import dataclasses
import functools
import pkgutil
import re
import runpy
import sys

import numpy as np
import pytest
from support import catalog
from support.arrays import Guarded, place_of
from support.cards import assert_clean, compiled_for
from support.checking import assert_product, kernels_of
from support.processes import ROOT
from support.products import random_matrices

import nbkern
from nbkern import experimental, sources, tile
from nbkern.launch.cache.fingerprint import fingerprint
from nbkern.launch.memo import Memo
from nbkern.ops.builder import ProgramBuilder
from nbkern.plan.card import H100

EXAMPLE = ROOT / "examples" / "own_operation.py"
COPY = "copied_kernels"
QUICK_KINDS = {"matmul, split K"}


@functools.cache
def example():
    return runpy.run_path(str(EXAMPLE))


def test_the_example_passes_its_own_check(device, capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "with NumPy" in capsys.readouterr().out


def test_the_example_uses_only_exported_names():
    exported = {"nbkern": nbkern, "tile": tile, "host": experimental, "low": example()["low"]}
    for node in ast.walk(ast.parse(EXAMPLE.read_text())):
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert ast.unparse(node.value) not in exported or node.attr in exported[ast.unparse(node.value)].__all__


def test_the_example_is_cached_and_loses_nothing_to_ptxas():
    assert fingerprint(example()["build_product"]) and fingerprint(example()["build_total"])
    _, images = compiled_for(H100, lambda: example()["matmul"](*random_matrices(m=128, k=128, n=256)))
    for image in images:
        assert_clean(image, H100)


@pytest.mark.parametrize(
    ("sizes", "layout", "kernels"),
    [
        ((500, 184, 40), "padded", ["product"]),
        ((130, 261, 330), "padded", ["product", "repack"]),
        ((100, 300, 330), "reversed", ["repack", "repack", "product", "total", "repack"]),
        pytest.param((4000, 4344, 2048), "contiguous", ["product", "total"], marks=pytest.mark.gpu),
    ],
)
def test_the_example_takes_any_layout_and_repeats(device, sizes, layout, kernels):
    for seed in range(2):
        values = random_matrices(seed, **dict(zip("mnk", sizes, strict=True)))
        a, b = (Guarded.holding(x, layout) for x in values)
        assert kernels_of(nbkern.explain(example()["matmul"], a.array, b.array)) == kernels
        c = example()["matmul"](a.array, b.array)
        assert place_of(c) == device
        assert_product(nbkern.to_host(c), *values)
        a.assert_untouched()


@pytest.mark.parametrize(
    ("shape", "dtype", "error"), [((24, 8), np.float16, ValueError), ((24, 16), np.float32, TypeError)]
)
def test_an_out_that_differs_from_the_planned_result_is_refused(device, shape, dtype, error):
    out = Guarded(shape, dtype)
    with pytest.raises(error, match="out has"):
        experimental.run(example()["MATMUL"], random_matrices(), out.array, (), None)
    out.assert_untouched()


def test_a_planner_s_result_is_out(device):
    values, out = random_matrices(), Guarded((24, 16), np.float16, "transposed")
    assert experimental.run(example()["MATMUL"], values, out.array, (), None) is out.array
    assert_product(out.read(), *values)


def test_the_example_s_out_may_be_an_input(device):
    values = random_matrices(m=300, k=384, n=384)  # one SM stores a row's first tile before it reads for the second
    a, b = map(nbkern.to_device, values)
    with nbkern.options(sms=1):
        assert example()["matmul"](a, b, out=a) is a
    assert_product(nbkern.to_host(a), *values)


def test_new_results_are_contiguous_whatever_layout_the_planner_names(device):
    """Some frameworks' allocators know only a shape, so a kernel that followed other strides could write outside."""

    def plan(request):
        program = experimental.ProgramBuilder(request, request.inputs[0], request.inputs)
        for result in (program.result, *program.further):
            experimental.copy(program, program.inputs[0], result, "copy")
        return program.finish("portable")

    values, _ = random_matrices()
    for result in experimental.run(experimental.Operation("twice", ("x",), plan), (nbkern.to_device(values).T[::2],)):
        assert place_of(result) == device and result.strides == (result.shape[1] * 2, 2)
        np.testing.assert_array_equal(nbkern.to_host(result), values.T[::2])


def test_too_few_inputs_or_batch_indices_are_named(device):
    with pytest.raises(TypeError, match=r"matmul takes a tuple of arrays, \('a', 'b'\), and got 1"):
        experimental.run(example()["MATMUL"], random_matrices()[:1])
    low = example()["low"]
    for batch in (0, (), (0, 0)):
        with pytest.raises(TypeError, match="takes 3 batch indices"):
            low.StridedArray.describe(low.StridedAccess(tile.float16))[batch]


@pytest.fixture(scope="module")
def copied_kernels(tmp_path_factory):
    folder, original = tmp_path_factory.mktemp("user"), sources.PACKAGE / "kernels"
    for path in original.rglob("*.py"):
        copy = folder / COPY / path.relative_to(original)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(r"nbkern\.kernels(?![\w.]*plan(\.\w+)? import)", COPY, path.read_text()))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
    for name in [name for name in sys.modules if name.startswith(COPY)]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK_KINDS else [pytest.mark.full]) for kind in catalog.KINDS]
)
def test_a_copy_of_a_built_in_kernel_works_outside_the_package(device, copied_kernels, monkeypatch, kind):
    builders, launch = [], ProgramBuilder.launch_spec

    def launch_the_copy(program, spec, *others):
        builders.append(pkgutil.resolve_name(spec.builder.replace("nbkern.kernels", COPY)))
        launch(program, dataclasses.replace(spec, builder=builders[-1]), *others)

    monkeypatch.setattr(ProgramBuilder, "launch_spec", launch_the_copy)
    for memo in ("plans._plans", "staged_call._plans", "entry._repeats", "entry._by_form"):  # or they would outlive it
        monkeypatch.setattr(f"nbkern.launch.{memo}", Memo(8))
    case = catalog.draw(kind)
    placed = case.recipe.placed()
    report = nbkern.explain(case.recipe.run, placed)
    assert report.device == device
    assert f"/{COPY}/" in report.ptx and "nbkern/kernels/" not in report.ptx
    assert all(map(fingerprint, set(builders)))  # so each is cached
    case.check(*map(nbkern.to_host, case.recipe.run(placed)))
