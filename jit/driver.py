"""The CUDA driver: one GPU's facts, modules, tensor maps and launches."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver as cu

from .source import Source

MAX_PARAMS_BYTES = 1024
MAX_STREAMS = 16  # for which one launcher keeps its configurations

# Takes the kernel's parameter struct and whether to launch with programmatic dependent launch.
Launcher = Callable[[bytes, bool], None]


class DriverError(RuntimeError):
    """A CUDA driver call failed."""


@dataclass(frozen=True, slots=True)
class TensorMapShape:
    """A 3-D tensor map less its address. Innermost dimension first; strides in bytes, for the outer two."""

    element_bytes: int
    sizes: tuple[int, int, int]
    strides: tuple[int, int]
    box: tuple[int, int, int]
    swizzle: int  # 0, 32, 64 or 128 bytes
    fetch_bytes: int = 256  # the aligned piece around a request that L2 asks memory for: 64, 128 or 256

    @property
    def dense_bytes(self) -> int:
        """The tensor's size if its elements fill their span with no gap or overlap, in any order. Otherwise 0."""
        filled = self.sizes[0] * self.element_bytes
        for stride, size in sorted(zip(self.strides, self.sizes[1:], strict=True)):
            if size > 1 and stride != filled:
                return 0
            filled *= size
        return filled


def _call(function: Callable[..., tuple[Any, ...]], *args: object) -> Any:
    status, *results = function(*args)
    if status:
        raise DriverError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _encoder() -> Callable[..., int]:
    """cuTensorMapEncodeTiled wants its result on a 64-byte boundary, which cuda.bindings' own object need not be."""
    return _library().cuTensorMapEncodeTiled


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None with no driver. The process may still fork afterwards.

    After any call through cuda.bindings, the driver may crash in a forked child such as vLLM's engine.
    """
    version = ctypes.c_int()
    try:
        status = _library().cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if status else (version.value // 1000, version.value % 1000 // 10)


def driver_release() -> str:
    """The kernel module's own description of its version, which CUDA's version number does not pin down."""
    described = Path("/proc/driver/nvidia/version")
    return described.read_text() if described.exists() else ""


class _Buffers(threading.local):
    """The driver reads parameters and writes tensor maps with the GIL released, so each thread has its own."""

    def __init__(self) -> None:
        room = ctypes.create_string_buffer(MAX_PARAMS_BYTES)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(room))
        self.params = room, ctypes.addressof(self._pointers)  # where to write them, and what a launch is given
        spare = ctypes.create_string_buffer(128 + 64)
        self.tensor_map = (ctypes.c_uint8 * 128).from_buffer(spare, -ctypes.addressof(spare) % 64)


_buffers = _Buffers()


def _launch_config(grid: int, threads: int, smem_bytes: int, cluster: int, stream: int, pdl: bool) -> Any:
    attributes = []
    # A cluster size of 1 is left out: naming it lowers occupancy on SM12x.
    if cluster > 1:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = cluster, 1, 1
        attributes.append(attribute)
    if pdl:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = smem_bytes, cu.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class Device:
    """One GPU, through the primary context that torch uses too. Any thread may call, whichever GPU is current."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.name: str = properties.name
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        self.sms: int = properties.multi_processor_count
        self._context = _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, index))

    @property
    def l2_bytes(self) -> int:
        return int(torch.cuda.get_device_properties(self.index).L2_cache_size)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Makes the context current, and allows calls that a graph capture under way would forbid."""
        _call(cu.cuCtxPushCurrent, self._context)
        mode = _call(cu.cuThreadExchangeStreamCaptureMode, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            _call(cu.cuThreadExchangeStreamCaptureMode, mode)
            _call(cu.cuCtxPopCurrent)

    def load(
        self, source: Source, cubin: Callable[[Source], bytes], smem_bytes: int, carveout: int | None = None
    ) -> Any:
        """Loads the kernel of `source`, whose machine code `cubin` supplies. `carveout` is a percentage."""
        image = cubin(source)
        with self._current():
            function = _call(cu.cuModuleGetFunction, _call(cu.cuModuleLoadData, image), source.entry.encode())
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(cu.cuFuncSetAttribute, function, limit, smem_bytes)
            if carveout is not None:
                split = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                _call(cu.cuFuncSetAttribute, function, split, carveout)
        return function

    def launcher(self, function: Any, grid: int, threads: int, smem_bytes: int, cluster: int) -> Launcher:
        """A launch on torch's current stream, with all that does not change from call to call bound."""
        index, context = self.index, int(self._context)
        current_stream = torch._C._cuda_getCurrentRawStream

        configs: dict[int, tuple[Any, ...]] = {}  # by stream: without and with programmatic dependent launch

        def launch(params: bytes, pdl: bool) -> None:
            status, current = cu.cuCtxGetCurrent()
            if status or int(current) != context:
                with self._current():
                    return launch(params, pdl)
            if (both := configs.get(stream := current_stream(index))) is None:
                if len(configs) >= MAX_STREAMS:
                    configs.clear()
                shape = grid, threads, smem_bytes, cluster, stream
                both = configs[stream] = _launch_config(*shape, False), _launch_config(*shape, True)
            room, address = _buffers.params
            room.raw = params
            if status := cu.cuLaunchKernelEx(both[pdl], function, address, 0)[0]:
                raise DriverError(f"cuLaunchKernelEx failed with {status.name}")

        return launch

    def tensor_map(self, shape: TensorMapShape) -> Callable[[int], bytes]:
        """A function from an address to the 128 bytes of the tensor map."""
        data_type = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * shape.element_bytes}").value
        context = int(self._context)
        swizzle = f"{shape.swizzle}B" if shape.swizzle else "NONE"
        layout = (
            (ctypes.c_uint64 * 3)(*shape.sizes),
            (ctypes.c_uint64 * 2)(*shape.strides),
            (ctypes.c_uint32 * 3)(*shape.box),
            (ctypes.c_uint32 * 3)(1, 1, 1),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}").value,
            getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{shape.fetch_bytes}B").value,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
        )
        # On Blackwell, drivers may set bit 85 for a small view, which then faults now and again. NVIDIA's cure, in the
        # notes to driver 595.71.05, is to clear it. It stays only where 128 KB are certainly the tensor's own memory.
        needs_cure = self.capability[0] in (10, 12) and shape.dense_bytes < 128 << 10

        # Only the address differs from map to map. Where the driver puts it first and as it is, the rest is kept, since
        # encoding takes a quarter of a call's time on the host.
        rest = b""

        def encode(address: int) -> bytes:
            nonlocal rest
            if rest:
                return address.to_bytes(8, "little") + rest
            status, current = cu.cuCtxGetCurrent()
            if status or int(current) != context:
                with self._current():
                    return encode(address)
            result = _buffers.tensor_map
            if status := _encoder()(result, data_type, 3, ctypes.c_void_p(address), *layout):
                raise DriverError(f"cuTensorMapEncodeTiled failed with {cu.CUresult(status).name} for {shape}")
            if needs_cure:
                result[85 // 8] &= ~(1 << 85 % 8)
            encoded = bytes(result)
            if encoded[:8] == address.to_bytes(8, "little"):
                rest = encoded[8:]
            return encoded

        return encode

    def active_clusters(self, function: Any, threads: int, smem_bytes: int, cluster: int) -> int:
        """How many clusters of this many blocks, 2 or more, the GPU can run at once."""
        config = _launch_config(cluster, threads, smem_bytes, cluster, 0, False)
        with self._current():
            status, count = cu.cuOccupancyMaxActiveClusters(function, config)
        if status == cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
            return 0
        if status:
            raise DriverError(f"cuOccupancyMaxActiveClusters failed with {status.name}")
        return int(count)

    def run_apart(self, function: Any, threads: int, result_bytes: int, smem_bytes: int = 0, cluster: int = 1) -> bytes:
        """Runs one cluster whose only parameter is a result pointer, and waits. It disturbs no capture under way."""
        result = ctypes.create_string_buffer(result_bytes)
        with self._current():
            stream = _call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            memory = _call(cu.cuMemAlloc, result_bytes)
            try:
                room, address = _buffers.params
                room.raw = int(memory).to_bytes(8, "little")
                config = _launch_config(cluster, threads, smem_bytes, cluster, int(stream), False)
                _call(cu.cuLaunchKernelEx, config, function, address, 0)
                _call(cu.cuMemcpyDtoHAsync, ctypes.addressof(result), memory, result_bytes, stream)
                _call(cu.cuStreamSynchronize, stream)
            finally:
                _call(cu.cuMemFree, memory)
                _call(cu.cuStreamDestroy, stream)
        return result.raw
