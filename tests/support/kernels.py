"""Small kernels for tests: arrays that they can index, and a way to run a Python function in every thread."""

import linecache
import re
from dataclasses import dataclass

import numpy as np
import pytest

from nbkern.compiler import Kernel, Parameter, PtxFile, Value, bind, compile_kernel, convert, reinterpret, when
from nbkern.compiler.promotion import base_type
from nbkern.errors import CompileError
from nbkern.launch import cache
from nbkern.plan import dtypes
from nbkern.plan.block import WARP, BlockPlan, RolePlan
from nbkern.plan.dtypes import DType, float64, int32, int64, uint8, uint64
from nbkern.plan.image import POINTER, KernelSpec
from support import direct
from support.arrays import Guarded, place_of

ONE_WARP = BlockPlan((RolePlan("worker", 1),))

_thread = bind("thread")
_access = PtxFile(
    "access.ptx",
    """
.func (.reg .${register} value) load(.reg .b64 address)
{
    ld.global.${type} value, [address];
}
.func store(.reg .b64 address, .reg .${register} value)
{
    st.global.${type} [address], value;
}
""",
)
_DTYPES = [d for d in dtypes.BY_NAME.values() if d.kind in ("bool", "int", "uint") or d.ptx in ("f32", "f64")]


@dataclass(frozen=True)
class Array:
    """A kernel parameter for a contiguous array."""

    dtype: DType
    pointer: Value = Parameter(POINTER)

    def __getitem__(self, index):
        return convert(_access.load(self.address(index), **self._types()), self.dtype)

    def put(self, index, value):
        _access.store(self.address(index), value, **self._types())

    def address(self, index):
        return self.pointer + index * self.dtype.itemsize

    def _types(self):
        return (
            {"type": uint8, "register": int32} if self.dtype.bits == 8 else {"type": self.dtype, "register": self.dtype}
        )


def thread_number():
    """In the whole grid."""
    block, threads, thread = (_thread.special(register=name) for name in ("ctaid.x", "ntid.x", "tid.x"))
    return block * threads + thread


def spec_of(kernel):
    return KernelSpec(lambda: kernel)


def ptx_of(kernel, debug=False):
    return cache.get_image(spec_of(kernel), "sm_90a", debug).ptx


def function_kernel(function, names):
    """Each thread calls `function` on its element of each input, and stores each result's bits and type."""

    def call(inputs, out, count):
        index = thread_number()
        with when(index < count):
            for place, result in enumerate(function(*(column[index] for column in inputs))):
                value = (
                    result
                    if isinstance(result, Value)
                    else convert(result, dtypes.BY_NAME[np.array(result).dtype.name])
                )
                value = convert(value, base_type(value.dtype))
                is_float = value.dtype.kind == "float"
                bits = reinterpret(convert(value, float64), int64) if is_float else convert(value, int64)
                out.put((2 * place) * count + index, bits)
                out.put(
                    (2 * place + 1) * count + index, _DTYPES.index(value.dtype if value.dtype in _DTYPES else float64)
                )

    def in_each_thread(inputs, out, count):
        call(inputs, out, count)

    inputs = tuple(Array(dtypes.BY_NAME[name]) for name in names)
    return Kernel(in_each_thread, ONE_WARP, {"inputs": inputs, "out": Array(int64), "count": Parameter(int32)})


def evaluate(device, function, *columns, most=64):
    """The results of a function that returns a tuple: an array for each, of the type that the kernel computed in."""
    count = len(columns[0])
    out = Guarded((most, 2, count), "int64")
    inputs = {str(index): {"pointer": Guarded.holding(column).array} for index, column in enumerate(columns)}
    spec = spec_of(function_kernel(function, [column.dtype.name for column in columns]))
    direct.launch(spec, -(-count // WARP), inputs=inputs, out={"pointer": out.array}, count=count)
    assert place_of(out.array) == device
    results = []
    for bits, tags in out.read():
        if tags[0] >= 0:
            dtype = _DTYPES[tags[0]]
            results.append(
                bits.view({"float": float64, "uint": uint64}.get(dtype.kind, int64).numpy).astype(dtype.numpy)
            )
    return results


def assert_as_python(device, function, *columns):
    """A device function gives what Python does with the same numbers."""
    got = evaluate(device, function, *columns)
    expected = list(zip(*map(function.function, *(column.tolist() for column in columns)), strict=True))
    assert len(got) == len(expected)
    for place, (values, wanted) in enumerate(zip(got, expected, strict=True)):
        assert values.tolist() == list(wanted), f"result {place}"


def assert_refused(folder, statement, reason, names, parameters):
    """A kernel with this statement fails to compile, with a short message that starts at the statement's line."""
    path, names = folder / "authors.py", dict(names)
    path.write_text(f"def kernel({', '.join(parameters)}):\n    unused = 0\n    {statement}\n")
    linecache.checkcache(str(path))
    exec(compile(path.read_text(), str(path), "exec"), names)
    with pytest.raises(CompileError, match=f"(?s){reason}") as caught:
        compile_kernel(Kernel(names["kernel"], ONE_WARP, parameters), "sm_90a")
    lines = str(caught.value).splitlines()
    assert lines[0] == f"{path}:3 in kernel: {statement}"
    assert len(lines) <= 8, caught.value


def computes_in_float64(ptx):
    """Only instructions count: some releases of NVVM declare float64 registers that nothing uses."""
    return bool(re.search(r"\w\.f64", ptx))
