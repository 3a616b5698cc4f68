import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checking import assert_product
from support.processes import run_script
from support.products import random_matrices

import nbkern
from nbkern.errors import KernelFault
from nbkern.plan import hang
from nbkern.plan.card import A100, H100
from nbkern.runtime.dtypes import as_dtype
from nbkern.runtime.options import current_options
from nbkern.runtime.streams import stream_handle


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("NBKERN_DEVICE", "NBKERN_ARCH", "NBKERN_TIME_LIMIT"):
        monkeypatch.delenv(name, raising=False)


def test_blocks_nest_and_restore_even_after_an_error():
    before = current_options()
    assert (before.device, before.arch, before.debug, before.card) == ("auto", "auto", False, H100)
    with nbkern.options(device="emulator", debug=True, sms=3):
        with pytest.raises(KeyError), nbkern.options(card="A100", debug=False, seed=7):
            inner = current_options()
            raise KeyError
        outer = current_options()
    assert (inner.device, inner.debug, inner.seed) == ("emulator", False, 7)
    assert (inner.card.capability, inner.card.sms) == (A100.capability, 3)
    assert (outer.debug, outer.seed, outer.card.name) == (True, 0, "H100")
    assert current_options() == before


def test_options_stay_in_their_task_and_out_of_running_threads():
    async def arch_inside(arch):
        with nbkern.options(arch=arch):
            await asyncio.sleep(0)
            return current_options().arch

    async def both():
        return await asyncio.gather(arch_inside("sm80"), arch_inside("portable"))

    assert asyncio.run(both()) == ["sm80", "portable"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with nbkern.options(arch="sm80"):
            assert pool.submit(current_options).result().arch == "auto"


def test_the_environment_is_read_at_each_call_and_a_block_overrides_it(monkeypatch):
    monkeypatch.setenv("NBKERN_DEVICE", "emulator")
    monkeypatch.setenv("NBKERN_ARCH", "sm80")
    monkeypatch.setenv("NBKERN_TIME_LIMIT", "inf")
    found = current_options()
    assert (found.device, found.arch, found.time_limit) == ("emulator", "sm80", math.inf)
    with nbkern.options(device="auto", arch="sm90", time_limit=2):
        found = current_options()
    assert (found.device, found.arch, found.time_limit) == ("auto", "sm90", 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "cuda"),
        ("device", 0),
        ("arch", "sm_90"),
        ("arch", ["sm90"]),
        ("debug", 1),
        ("card", "H1000"),
        ("sms", 0),
        ("memory_limit", 0),
        ("memory_limit", "1GB"),
        ("sms", True),
        ("seed", -1),
        ("seed", 1.5),
        ("time_limit", 0),
        ("time_limit", math.nan),
        ("time_limit", "60"),
    ],
)
def test_a_bad_option_is_named_at_once(name, value):
    with pytest.raises(ValueError, match=f"^{name} is .*; it must be"):
        nbkern.options(**{name: value})


@pytest.mark.parametrize("name", ["NBKERN_DEVICE", "NBKERN_ARCH", "NBKERN_TIME_LIMIT"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "fast")
    with pytest.raises(ValueError, match=f"{name} is 'fast'"):
        nbkern.to_device(np.zeros(1))


def test_with_no_gpu_auto_warns_once_at_the_callers_line_and_gpu_says_what_to_do():
    script = """
        import warnings, nbkern
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(nbkern.to_device([1.0]), nbkern.to_device([2.0]).shape)
        print([(w.filename, w.lineno) for w in caught if "emulator" in str(w.message)])
        try:
            with nbkern.options(device="gpu"):
                nbkern.to_device([1.0])
        except nbkern.Error as error:
            print(error)
    """
    array, warned, refusal = run_script(script, CUDA_VISIBLE_DEVICES="").splitlines()
    assert "on the emulator" in array
    assert warned == "[('<string>', 5)]"
    assert refusal.startswith("This call needs a GPU, but") and "NBKERN_DEVICE=emulator" in refusal


def test_a_driver_that_fails_is_an_error_and_not_a_reason_to_emulate():
    script = """
        import nbkern
        from cuda.bindings import driver
        driver.cuInit = lambda flags: (driver.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)
        try:
            nbkern.to_device([1.0])
        except nbkern.Error as error:
            print(error)
    """
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in run_script(script)


def test_dtypes_are_named_in_any_framework():
    import ml_dtypes

    assert {as_dtype(value, "dtype").name for value in (np.half, np.dtype(">f2"), "float16", "f2")} == {"float16"}
    assert as_dtype(ml_dtypes.bfloat16, "dtype") is as_dtype("bfloat16", "dtype")
    torch = pytest.importorskip("torch")
    for name in ("bfloat16", "float32", "float8_e4m3fn", "bool"):
        assert as_dtype(getattr(torch, name), "dtype").name == name


@pytest.mark.parametrize("value", [None, "fp17", "f2,,", np.longdouble, str, object, 3, [1]])
def test_an_unknown_dtype_is_a_type_error(value):
    with pytest.raises(TypeError, match=r"^accumulate is .*float16"):
        as_dtype(value, "accumulate")


def test_streams_come_in_every_form():
    from cuda.bindings.driver import CUstream

    def having(**attributes):
        return type("Stream", (), attributes)()

    forms = [64, np.uint64(64), CUstream(64), having(__cuda_stream__=lambda _: (0, 64)), having(cuda_stream=64)]
    assert [stream_handle(form) for form in (*forms, having(ptr=64), having(__cuda_stream__=(0, 64)))] == [64] * 7
    assert stream_handle(1) == stream_handle(0) == 0
    for wrong, error in ((True, TypeError), ("0", TypeError), (1.0, TypeError), (-1, ValueError), (2**64, ValueError)):
        with pytest.raises(error, match=r"^stream is"):
            stream_handle(wrong)


def test_sms_bounds_the_blocks_of_a_tiled_product(device):
    a, config = np.zeros((1024, 64), np.float16), nbkern.GemmConfig(tile=(128, 256), cluster=(1, 1))
    for sms in (2, 3):
        with nbkern.options(sms=sms):
            report = nbkern.explain(nbkern.matmul, a, a.T, config=config)
        assert (report.device, report.launches[0].blocks) == (device, sms)


def test_debug_reads_a_report_after_every_call(device, monkeypatch):
    values = random_matrices()
    a, b = map(nbkern.to_device, values)
    with nbkern.options(debug=True):
        assert_product(nbkern.to_host(a @ b), *values)
        with monkeypatch.context() as patch:
            patch.setattr(hang, "describe", lambda report, image: f"{report.count(0)} zeros")
            with pytest.raises(KernelFault, match=f"^{hang.REPORT_BYTES} zeros"):
                a @ b
        assert_product(nbkern.to_host(a @ b), *values)


@pytest.mark.gpu
def test_sms_never_exceeds_the_gpus_own(probe):
    for sms in (None, 10**6):
        with nbkern.options(sms=sms):
            probe([1], [1], setting=sms)
    assert probe.requests[0].card == probe.requests[1].card
