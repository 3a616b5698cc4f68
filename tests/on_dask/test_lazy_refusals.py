"""What is refused while a graph is built. No chunk is ever computed here."""

import re

import dask
import dask.array as da
import numpy as np
import pytest
from support import catalog
from support.checking import bfloat16
from support.chunks import never_computed
from support.packed import Codes, Sparse
from support.processes import run_script
from support.scaled import e4m3
from support.user_functions import perturbed, scaled_relu, with_statistics

import nbkern
from nbkern import tile

pytestmark = pytest.mark.usefixtures("device")


def operands(array):
    return {"shift": array((500,)), "gain": array((300,)), "skip": array((300, 500)), "floor": 0.0}


MISTAKES = {
    "terms": lambda z: nbkern.matmul(z((300, 400)), z((401, 500))),
    "batches": lambda z: nbkern.matmul(z((200, 3, 4)), z((300, 4, 5))),
    "scalar": lambda z: nbkern.matmul(z(()), z((3,))),
    "fp8": lambda z: nbkern.matmul(z((3, 4), e4m3), z((4, 5))),
    "strings": lambda z: nbkern.matmul(z((3, 4), "U2"), z((4, 5))),
    "dtype": lambda z: nbkern.matmul(z((3, 4)), z((4, 5)), dtype=np.int32),
    "tf32": lambda z: nbkern.matmul(z((3, 4)), z((4, 5)), tf32="yes"),
    "config": lambda z: nbkern.matmul(z((3, 4)), z((4, 5)), config=(64, 64)),
    "unmarked": lambda z: nbkern.matmul(z((3, 4)), z((4, 5)), epilogue=abs),
    "epilogue": lambda z: nbkern.matmul(z((301, 4)), z((4, 500)), epilogue=scaled_relu(**operands(z))),
    "prologue": lambda z: nbkern.matmul(
        z((3, 4)), z((4, 5)), prologue=perturbed(mean=z((4,)), gain=1.0, noise=1.0, pull=1.0)
    ),
    "weight": lambda z: nbkern.linear(z((3, 400)), z((400, 500))),
    "bias": lambda z: nbkern.linear(z((3, 4)), z((500, 4)), z((400,))),
    "a number for a bias": lambda z: nbkern.linear(z((3, 4)), z((5, 4)), 1.0),
    "activation": lambda z: nbkern.linear(z((3, 4)), z((5, 4)), activation="swish"),
    "integers": lambda z: nbkern.linear(z((3, 4), np.int8), z((5, 4), np.int8), activation="relu"),
    "subscripts": lambda z: nbkern.einsum("ij,jk->il", z((3, 4)), z((4, 5))),
    "lengths": lambda z: nbkern.einsum("ij,jk", z((3, 400)), z((500, 5))),
    "k": lambda z: nbkern.gemm_topk(z((3, 4)), z((4, 127)), 128),
    "large k": lambda z: nbkern.gemm_topk(z((3, 4)), z((4, 500)), 129),
    "softmax": lambda z: nbkern.gemm_topk(z((3, 4)), z((4, 5)), 2, softmax="yes"),
    "scores": lambda z: nbkern.gemm_topk(z((300, 4)), z((4, 500)), 2, epilogue=with_statistics(**operands(z))),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=list(MISTAKES))
def test_a_mistake_has_its_usual_message(mistake):
    with pytest.raises((TypeError, ValueError)) as usual:
        mistake(lambda shape, dtype=np.float32: np.zeros(shape, dtype))
    with pytest.raises(usual.type, match=re.escape(str(usual.value))):
        mistake(never_computed)


LAZY = {
    "matmul": nbkern.matmul,
    "linear": nbkern.linear,
    "einsum": lambda *both, **keywords: nbkern.einsum("ij,jk", *both, **keywords),
    "gemm_topk": lambda *both, **keywords: nbkern.gemm_topk(*both, 2, **keywords)[0],
}


@pytest.mark.parametrize("function", LAZY.values(), ids=list(LAZY))
def test_what_cannot_go_into_a_graph_is_named(function):
    x, plain = never_computed((4, 4), chunks=2), np.zeros((4, 4), np.float32)
    assert isinstance(function(x, plain), da.Array)
    for error, message, call in [
        (TypeError, "out cannot", lambda: function(x, x, out=plain)),
        (TypeError, "out cannot", lambda: function(plain, plain, out=x)),
        (TypeError, "stream cannot", lambda: function(x, x, stream=0)),
        (ValueError, "compute_chunk_sizes", lambda: function(x[x[:, 0] > 0], x)),
        (TypeError, "masked", lambda: function(da.ma.masked_less(da.ones((4, 4)), 0), x)),
        (TypeError, "map_blocks", lambda: function(dask.delayed(plain), plain)),
        (TypeError, "map_blocks", lambda: function([x[0]] * 4, plain)),
        (TypeError, "map_blocks", lambda: nbkern.explain(function, x, x)),
        (TypeError, "map_blocks", lambda: nbkern.precompile(function, [(x, x)])),
        (TypeError, "map_blocks", lambda: nbkern.capture(function, x, x)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_linear_refuses_a_norm_and_a_packed_weight():
    x, weight = never_computed((4, 64), np.float16), np.ones((8, 64), np.float16)
    with pytest.raises(TypeError, match=r"rms_weight.*map_blocks"):
        nbkern.linear(x, weight, rms_weight=weight[0])
    with pytest.raises(TypeError, match=r"PackedWeight.*map_blocks"):
        nbkern.linear(x, nbkern.pack_weight(weight, "int4"))


def test_the_limits_hold_for_tasks_and_not_for_whole_arrays():
    tall, weight = never_computed((2**32, 256), bfloat16, (2**28, 256)), np.ones((256, 8), bfloat16)
    assert nbkern.matmul(tall, weight).shape == (2**32, 8)
    assert nbkern.einsum("ki,kj", tall, tall).shape == (256, 256)
    with pytest.raises(ValueError, match="int32 indices"):
        nbkern.gemm_topk(weight.T, tall.T, 2)


def test_a_graph_is_built_with_no_gpu_and_no_compiler():
    script = """
        import sys, nbkern
        assert "dask" not in sys.modules
        import dask.array as da
        x = da.ones((8, 8), chunks=1)
        with nbkern.options(device="gpu"):
            print(nbkern.linear(x, x, x[0], activation="gelu").shape, nbkern.gemm_topk(x, x, 3)[1].shape)
        assert "nbkern.compiler" not in sys.modules
    """
    assert run_script(script, CUDA_VISIBLE_DEVICES="") == "(8, 8) (8, 3)"


def test_each_array_of_each_operation_is_refused_or_stays_lazy():
    refusing = set()
    for recipe in (catalog.draw(kind).recipe for kind in catalog.KINDS):
        if recipe.function.__module__.startswith("nbkern") and not any(
            isinstance(it, Codes | Sparse) for it in recipe.keywords.values()
        ):
            for name, array in recipe.keywords.items():
                if isinstance(array, np.ndarray):
                    try:
                        results = recipe.function(**recipe.keywords | {name: never_computed(array.shape, array.dtype)})
                    except TypeError as error:
                        assert "map_blocks" in str(error)
                        refusing.add(recipe.function.__name__)
                    else:
                        assert isinstance(results[0] if type(results) is tuple else results, da.Array)
    assert {"attention", "conv2d", "gemm", "quantize", "sample"} <= refusing and "matmul" not in refusing


def test_transfers_functions_and_kernels_refuse_one():
    @nbkern.kernel(tile.Block(warps=1))
    def nothing(x: tile.Output(tile.float32, ndim=1)):
        pass

    x, on_device = never_computed((4,)), nbkern.to_device(np.ones(4, np.float32))
    for call in (
        nbkern.to_device,
        nbkern.to_host,
        nbkern.elementwise(lambda x: x + 1),
        nothing[1],
        on_device.__add__,
        lambda x: on_device.__setitem__(..., x),
        lambda x: on_device.__setitem__(..., [*x]),
        lambda x: on_device[x.astype(int)],
        lambda x: nbkern.tensordot(x, x, 1),
        lambda x: nbkern.matmul_each([x[None]], [x[:, None]]),
        lambda x: nbkern.pack_weight(x[None], "int4"),
    ):
        with pytest.raises(TypeError, match="map_blocks"):
            call(x)
