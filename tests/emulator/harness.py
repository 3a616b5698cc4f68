"""Runs hand-written PTX on the device that the options name. ptxas sees it too, so that a test's PTX is real PTX."""

import functools

import numpy as np
import pytest

import nbkern
from nbkern import toolchain
from nbkern.emulator import Fault
from nbkern.plan import dtypes
from nbkern.plan.image import TENSOR_MAP_BYTES, KernelImage
from nbkern.plan.names import Names
from nbkern.plan.program import Pointer, TensorMap, Work
from nbkern.runtime.device import PackedLaunch
from nbkern.runtime.devices import choose_device
from nbkern.runtime.options import current_options

HEADER = ".version 8.3\n.target sm_90a\n.address_size 64\n"
NO_NAMES = Names()


def kernel_text(body, arrays=(), maps=(), cluster=1, module="", directives=""):
    """In `body`, an array's or a tensor map's name is a register that holds its address.

    `tid`, `block` and `smem` are set too. r, d, h and p are numbered registers of 32, 64, 16 and 1 bits.
    """
    loads = [f"add.u64 {name}, parameters, {TENSOR_MAP_BYTES * at};" for at, name in enumerate(maps)]
    loads += [f"ld.param.u64 {name}, [all+{TENSOR_MAP_BYTES * len(maps) + 8 * at}];" for at, name in enumerate(arrays)]
    return f"""{HEADER}.extern .shared .align 1024 .b8 dynamic[];
{module}
.visible .entry test(.param .align 64 .b8 all[{_parameter_bytes(arrays, maps)}])
{f".reqnctapercluster {cluster}" if cluster > 1 else ""} {directives}
{{
    .reg .b32 r<200>, tid, block, smem;
    .reg .b64 d<40>, {", ".join(["parameters", *maps, *arrays])};
    .reg .b16 h<8>;
    .reg .pred p<8>;
    mov.u32 tid, %tid.x; mov.u32 block, %ctaid.x; mov.u32 smem, dynamic;
    mov.b64 parameters, all; cvta.param.u64 parameters, parameters;
    {" ".join(loads)}
{body}
}}
"""


def run(
    body, *, threads=32, blocks=1, shared=0, cluster=1, names=NO_NAMES, maps=None, module="", directives="", **arrays
):
    """The arrays as the kernel leaves them. `maps` gives each tensor map as (array's name, box, swizzle)."""
    maps = maps or {}
    ptx, size = kernel_text(body, arrays, maps, cluster, module, directives), _parameter_bytes(arrays, maps)
    image = KernelImage("test", "sm_90a", ptx, _assemble(ptx), "", 0, threads, cluster, shared, False, (), size, names)
    pointers = {name: Pointer(index) for index, name in enumerate(arrays)}
    slots = tuple((TENSOR_MAP_BYTES * len(maps) + 8 * at, pointer) for at, pointer in enumerate(pointers.values()))
    described = tuple(
        (TENSOR_MAP_BYTES * at, tensor_map(arrays[name], box, swizzle, pointers[name]))
        for at, (name, box, swizzle) in enumerate(maps.values())
    )
    options, results = current_options(), {name: np.array(array, order="C") for name, array in arrays.items()}
    device, _ = choose_device(options, {})
    assert options.device == ("emulator" if device.ordinal is None else "gpu")
    with device.current():
        contents = [array.reshape(-1).view(np.uint8) for array in results.values()]
        addresses = [device.allocate(content.size, 0) for content in contents]
        try:
            for address, content in zip(addresses, contents, strict=True):
                device.upload(address, content, 0)
            packed = PackedLaunch(image, blocks, bytes(size), slots, described, Work())
            device.launcher(packed)(packed, addresses, 0)
            for address, content in zip(addresses, contents, strict=True):
                device.download(content, address, 0)
        finally:
            for address in addresses:
                device.free(address, 0)
    return results


def reports(body, *, seeds=4, **launch):
    """The emulator's report under each of several seeds. There must be one under all."""
    faults = []
    for seed in range(seeds):
        with nbkern.options(device="emulator", sms=2, seed=seed), pytest.raises(Fault) as caught:
            run(body, **launch)
        faults.append(caught.value)
    return faults


def assert_reported(kind, phrases, body, **launch):
    """`kind` may be several, where a mistake shows in different ways under different orders."""
    for fault in reports(body, **launch):
        assert fault.kind in ([kind] if isinstance(kind, str) else kind), str(fault)
        assert not [phrase for phrase in phrases if phrase not in str(fault)], str(fault)


def runs(body, *, seeds=4, **launch):
    """The results under each of several seeds."""
    for seed in range(seeds):
        with nbkern.options(seed=seed):
            results = run(body, **launch)
        yield results


def tensor_map(array, box, swizzle, pointer):
    """`box` is outermost first, like the array's shape. A float32 array is loaded as TF32."""
    dtype = dtypes.tfloat32 if array.dtype == np.float32 else dtypes.BY_NAME[array.dtype.name]
    return TensorMap(pointer, dtype, array.shape[::-1], np.ascontiguousarray(array).strides[-2::-1], box[::-1], swizzle)


def poisoned(shape, dtype=np.uint32):
    return np.full(shape, 0xDEADBEEF % 2 ** (8 * np.dtype(dtype).itemsize), f"u{np.dtype(dtype).itemsize}").view(dtype)


def store(value, *, index="tid", array="out", type="b32", offset=0):
    """PTX for array[index] = value."""
    return f"mad.wide.u32 d39, {index}, {int(type[1:]) // 8}, {array}; st.global.{type} [d39+{offset}], {value};"


def wait(barrier, parity):
    return (
        f"{{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared.b64 ended, [{barrier}], {parity}; "
        f"@!ended bra AGAIN; }}"
    )


def registers(first, count, letter="r"):
    return "{" + ", ".join(f"{letter}{number}" for number in range(first, first + count)) + "}"


def evaluate(instruction, result_bits, *operands):
    """Runs `instruction`, whose result is `x` and whose operands are `a`, `b`, `c` and `e`, on arrays of bits."""
    arrays = dict(zip("abce", operands, strict=False))
    lines = ["mad.lo.u32 tid, block, 128, tid;", f".reg .b{result_bits} x;"]
    for name, array in arrays.items():
        lines.append(f".reg .b{8 * array.itemsize} {name}; mad.wide.u32 d0, tid, {array.itemsize}, all_{name};")
        lines.append(f"ld.global.b{8 * array.itemsize} {name}, [d0];")
    lines += [instruction + ";", store("x", type=f"b{result_bits}")]
    count = len(operands[0])
    inputs = {f"all_{name}": array for name, array in arrays.items()}
    return run(
        "\n".join(lines), threads=128, blocks=count // 128, out=poisoned(count, f"u{result_bits // 8}"), **inputs
    )["out"]


def _parameter_bytes(arrays, maps):
    return TENSOR_MAP_BYTES * len(maps) + 8 * max(len(arrays), 1)


@functools.cache
def _assemble(ptx):
    return toolchain.assemble(ptx, "sm_90a").cubin
