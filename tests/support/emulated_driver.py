"""A driver for several cards, each an emulator with its own memory, so that the real runtime runs with no GPU.

Work is done as it is queued. A handle or an address that is used in another card's context is a fault.
"""

import ctypes
import functools
import itertools
import struct
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as cu

from nbkern import emulator
from nbkern.emulator.memory import FIRST_ADDRESS
from nbkern.launch import cache
from nbkern.launch.memo import Memo
from nbkern.plan.dtypes import BY_NAME, tfloat32
from nbkern.plan.program import PixelWalk, Pointer, TensorMap
from nbkern.runtime import clusters, devices, driver, emulated, gpu, gpu_graph, gpu_launcher, staging, tensor_maps
from nbkern.runtime.streams import LEGACY_STREAM

OK, FULL = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_SPACE = 2**44  # of each card's addresses
_TABLES = ("plans._plans", "staged_call._plans", "entry._repeats", "entry._by_form", "cache.winners._known")
_ASKED_ONCE = (devices, "_why_no_gpu"), (driver, "_has_several"), (clusters, "_count"), (clusters, "_empty_kernel")
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": lambda card: card.capability[0],
    "COMPUTE_CAPABILITY_MINOR": lambda card: card.capability[1],
    "MULTIPROCESSOR_COUNT": lambda card: card.sms,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": lambda card: card.shared_per_block,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": lambda card: card.shared_per_sm,
    "MAX_THREADS_PER_MULTIPROCESSOR": lambda card: card.threads_per_sm,
    "L2_CACHE_SIZE": lambda card: card.l2_bytes,
    "MEMORY_POOLS_SUPPORTED": lambda card: 1,
}


class Context:
    def __init__(self, ordinal, card):
        self.ordinal, self.card, self.memory = ordinal, card, emulator.Memory()
        self.memory._next += (1 + ordinal) * _SPACE
        self.capacity, self.is_retained = 2**30, False
        self.timings = 0

    def __int__(self):
        return 100 + self.ordinal

    @property
    def used(self):
        return sum(it.size for it in list(self.memory._allocations.values()))


@dataclass(eq=False)
class _Handle:
    context: Context
    image: object = None  # of a module and its function
    shared_bytes: int = 48 * 1024  # that a function may take
    works: list = field(default_factory=list)  # of a graph


class EmulatedDriver:
    def __init__(self, monkeypatch, cards):
        self.contexts, self.faults = list(itertools.starmap(Context, enumerate(cards))), []
        self._streams, self._captures, self._images, self._busy = {}, {}, {}, set()
        self._numbers, self._own, self._pinned = itertools.count(1000), threading.local(), []
        for name in (name for name in dir(self) if name.startswith("cu")):
            monkeypatch.setattr(cu, name, getattr(self, name))
        for kind in (gpu.Event, gpu_graph.StreamCapture, gpu_graph.GpuGraph):
            monkeypatch.setattr(kind.__del__, "__defaults__", (id,))
        for name in _TABLES:
            monkeypatch.setattr(f"nbkern.launch.{name}", Memo(1024))
        for module, name in _ASKED_ONCE:
            monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
        for module, name, value in (
            (cache, "get_image", functools.partial(self._noted, cache.get_image)),
            (devices, "_gpus", {}),
            (driver, "_started_in", None),
            (gpu, "_get_context", self.cuCtxGetCurrent),
            (gpu, "os", SimpleNamespace(register_at_fork=lambda **_: None)),
            (gpu_graph, "_launch_graph", self.cuGraphLaunch),
            (gpu_launcher, "_launch_kernel", self.cuLaunchKernelEx),
            (staging, "pool", staging.Pool(copiers=2, touchers=1, buffer_bytes=4096)),
            (tensor_maps, "_encoder", lambda mode: self._encode),
            (tensor_maps, "_replace_address", self.cuTensorMapReplaceAddress),
        ):
            monkeypatch.setattr(module, name, value)

    @property
    def stack(self):
        """This thread's contexts."""
        return vars(self._own).setdefault("stack", [])

    def set_device(self, ordinal):
        """As a framework does."""
        self.stack[-1:] = [self.contexts[ordinal]]

    def busy(self):
        """The cards that have run a kernel since this was last asked."""
        found, self._busy = sorted(self._busy), set()
        return found

    def new_stream(self, ordinal):
        self._streams[handle := next(self._numbers)] = self.contexts[ordinal]
        return handle

    def _require(self, holds, fault):
        """It is noted too, since a destructor's exception is ignored."""
        if not holds:
            self.faults.append(fault)
            raise AssertionError(fault)

    def _here(self, *handles, stream=LEGACY_STREAM):
        self._require(self.stack, "no context is current")
        context = self.stack[-1]
        self._require(all(it.context is context for it in handles), "a handle is of another context")
        self._require(stream == LEGACY_STREAM or self._streams.get(stream) is context, "the stream is not of this one")
        return context

    def _holder(self, address):
        context = self._here()
        self._require((address - FIRST_ADDRESS) // _SPACE == 1 + context.ordinal, "an address is of another card")
        return context

    def _view(self, address, size):
        return self._holder(address).memory.view(address, size)

    def _queue(self, stream, work):
        self._here(stream=stream)
        if stream in self._captures:
            self._captures[stream].works.append(work)
        else:
            work()
        return (OK,)

    def _noted(self, get_image, *arguments):
        image = get_image(*arguments)
        self._images[image.cubin] = image
        return image

    # Devices and contexts

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, 13000

    def cuDeviceGetCount(self):
        return OK, len(self.contexts)

    def cuDeviceGet(self, ordinal):
        return OK if ordinal < len(self.contexts) else cu.CUresult.CUDA_ERROR_INVALID_DEVICE, ordinal

    def cuDeviceGetName(self, length, ordinal):
        return OK, self.contexts[ordinal].card.name.encode()

    def cuDeviceTotalMem(self, ordinal):
        return OK, self.contexts[ordinal].capacity

    def cuDeviceGetAttribute(self, attribute, ordinal):
        return OK, _ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")](self.contexts[ordinal].card)

    def cuDevicePrimaryCtxRetain(self, ordinal):
        self.contexts[ordinal].is_retained = True
        return OK, self.contexts[ordinal]

    def cuCtxGetCurrent(self):
        return OK, self.stack[-1] if self.stack else 0

    def cuCtxGetDevice(self):
        return OK, self._here().ordinal

    def cuCtxPushCurrent(self, handle):
        self.stack.append(self.contexts[int(handle) - 100])
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.stack.pop()

    def cuCtxSynchronize(self):
        context = self._here()
        self._require(all(it.context is not context for it in list(self._captures.values())), "a capture is spoilt")
        return (OK,)

    def cuCtxRecordEvent(self, handle, event):
        self._require(handle == int(self._here(event)), "the context is not the event's")
        return self.cuCtxSynchronize()

    # Streams, events and graphs

    def cuStreamCreate(self, flags):
        return OK, self.new_stream(self._here().ordinal)

    def cuStreamDestroy(self, stream):
        del self._streams[stream]
        return (OK,)

    def cuStreamGetCtx(self, stream):
        return OK, self._streams[stream]

    def cuStreamSynchronize(self, stream):
        self._here(stream=stream)
        return (OK,)

    def cuEventCreate(self, flags):
        return OK, _Handle(self._here())

    def cuEventRecord(self, event, stream):
        self._here(event, stream=stream)
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        return self.cuEventRecord(event, stream)

    def cuEventQuery(self, event):
        return (OK,)

    cuEventSynchronize = cuEventQuery

    def cuEventElapsedTime(self, start, end):
        self._here(start, end).timings += 1
        return OK, 1000.0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return OK, mode

    def cuStreamIsCapturing(self, stream):
        self._here(stream=stream)
        return OK, cu.CUstreamCaptureStatus(int(stream in self._captures))

    def cuStreamBeginCapture(self, stream, mode):
        self._captures[stream] = _Handle(self._here(stream=stream))
        return (OK,)

    def cuStreamEndCapture(self, stream):
        return OK, self._captures.pop(stream)

    def cuGraphInstantiate(self, graph, flags):
        self._here(graph)
        return OK, graph

    def cuGraphLaunch(self, graph, stream):
        self._here(graph)
        return self._queue(stream, lambda: [work() for work in graph.works])

    # Memory

    def cuMemAlloc(self, size):
        context = self._here()
        return (FULL, None) if context.used + size > context.capacity else (OK, context.memory.allocate(size))

    def cuMemGetInfo(self):
        return OK, self._here().capacity - self._here().used, self._here().capacity

    def cuMemPoolCreate(self, properties):
        return OK, _Handle(self.contexts[properties.location.id])

    def cuMemPoolSetAttribute(self, pool, *_):
        return (OK,)

    cuMemPoolTrimTo = cuMemPoolSetAttribute

    def cuMemPoolGetAttribute(self, pool, attribute):
        return OK, pool.context.used

    def cuMemAllocFromPoolAsync(self, size, pool, stream):
        self._here(pool, stream=stream)
        return self.cuMemAlloc(size)

    def cuMemFreeAsync(self, address, stream):
        return self._queue(stream, functools.partial(self._holder(address).memory.free, address))

    def cuMemHostAlloc(self, size, flags):
        self._pinned.append(buffer := np.empty(size, np.uint8))
        return OK, buffer.ctypes.data

    def cuMemHostGetFlags(self, address):
        return cu.CUresult.CUDA_ERROR_INVALID_VALUE, None

    def cuPointerGetAttribute(self, attribute, address):
        return OK, (address - FIRST_ADDRESS) // _SPACE - 1

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        return self._queue(stream, functools.partial(ctypes.memmove, self._view(target, size).ctypes, source, size))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        return self._queue(stream, functools.partial(ctypes.memmove, target, self._view(source, size).ctypes, size))

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        return self._queue(stream, functools.partial(np.copyto, self._view(target, size), self._view(source, size)))

    def cuMemsetD8Async(self, address, value, size, stream):
        return self._queue(stream, functools.partial(self._view(address, size).fill, value))

    # Kernels

    def cuModuleLoadData(self, data):
        context, image = self._here(), self._images.get(data)  # or it is the empty kernel
        self._require(not image or image.target == context.card.target, "a cubin is for another architecture")
        return (FULL, None) if context.used + len(data) > context.capacity else (OK, _Handle(context, image))

    def cuModuleGetFunction(self, module, name):
        return OK, module

    def cuFuncGetAttribute(self, attribute, function):
        return OK, function.shared_bytes

    def cuFuncSetAttribute(self, function, attribute, value):
        self._require(value <= self._here(function).card.shared_per_block, "the card has less shared memory")
        function.shared_bytes = value
        return (OK,)

    def cuOccupancyMaxActiveClusters(self, function, config):
        card = self._here(function).card
        return OK, card.resident_clusters(_cluster_of(config), card.shared_per_sm // config.sharedMemBytes)

    def cuLaunchKernelEx(self, config, function, table, extra):
        context, image = self._here(function), function.image
        self._require(config.sharedMemBytes <= function.shared_bytes, "the function may not take that shared memory")
        block = ctypes.string_at(ctypes.c_void_p.from_address(table).value, image.parameter_bytes)
        sizes = {"blocks": config.gridDimX, "threads": config.blockDimX, "shared_bytes": config.sharedMemBytes}
        module = emulated._decode(image.ptx, image.names, _cluster_of(config))

        def run():
            self._busy.add(context.ordinal)
            module.launch(context.memory, block, card=context.card, **sizes)

        return self._queue(int(config.hStream), run)

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        self._holder(address)
        ctypes.memmove(tensor_map.getPtr() + 8, struct.pack("<Q", address), 8)
        return (OK,)

    def _encode(self, slot, element, rank, address, sizes, strides, *others):
        def read(at, count, kind=ctypes.c_int32):
            return tuple(ctypes.cast(at, ctypes.POINTER(kind))[:count])

        self._holder(address.value)
        *traversal, _, swizzle, _, _ = others
        if len(traversal) == 2:
            box, walk = read(traversal[0], rank), None
        else:
            lower, upper, *box, steps = traversal
            walk = PixelWalk(read(lower, rank - 2), read(upper, rank - 2), read(steps, rank)[1:-1])
        name = cu.CUtensorMapDataType(element).name.rpartition("_")[2].lower()
        axes = read(sizes, rank, ctypes.c_uint64), read(strides, rank - 1, ctypes.c_uint64), tuple(box)
        described = TensorMap(Pointer(0), BY_NAME.get(name, tfloat32), *axes, swizzle and 16 << swizzle, walk)
        ctypes.memmove(slot, encoded := emulator.encode_tensor_map(described, address.value), len(encoded))


def _cluster_of(config):
    wanted = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    return next((it.value.clusterDim.x for it in config.attrs if it.id == wanted), 1)
