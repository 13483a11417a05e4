"""The least time that the card's bandwidth and tensor cores allow."""

import struct
from dataclasses import dataclass

import torch

from ..core import build
from ..core.runtime import runtime_for
from ..jit.source import Source, render
from . import timing

THREADS, LOADS = 256, 4
READ_BYTES = 2 << 30

# An H100's FP8 rate by its datasheet, and what mma.sync reaches there. Other cards use their profile's.
H100_TFLOPS, H100_MMA_SYNC_TFLOPS = 1979, 401


@dataclass(frozen=True, slots=True)
class Roofline:
    read_gb_s: float
    tflops: float

    def microseconds(self, flops: int, moved_bytes: int) -> float:
        return max(flops / self.tflops / 1e6, moved_bytes / self.read_gb_s / 1e3)


def reader_source(arch: str) -> Source:
    text = render("common/read_bandwidth.cu", threads=THREADS, loads=LOADS)
    return Source("sm12x_read_bandwidth", arch, "read_bandwidth", text)


def measure_read_gb_s(device: torch.device) -> float:
    runtime = runtime_for(device)
    reader = runtime.device.load(reader_source(runtime.card.arch), build.cubin, 0)
    launch = runtime.device.launcher(reader, READ_BYTES // (16 * THREADS * LOADS), THREADS, 0, 1)
    data = torch.empty(READ_BYTES // 8, dtype=torch.int64, device=device).random_()
    params = struct.pack("<QQ", data.data_ptr(), 1)
    (microseconds,) = timing.race([lambda: launch(params, False)], rounds=25)
    return READ_BYTES / microseconds / 1e3


def measure_roofline(device: torch.device) -> Roofline:
    runtime = runtime_for(device)
    tflops = runtime.card.fp8_tflops
    if runtime.card.name == "h100":
        tflops = H100_TFLOPS if runtime.gpu.is_hopper else H100_MMA_SYNC_TFLOPS
    return Roofline(measure_read_gb_s(device), tflops)
