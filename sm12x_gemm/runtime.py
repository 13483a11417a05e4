"""What the library holds for each GPU: its row, its loaded kernels and its prepared calls."""

from collections.abc import Hashable
from functools import cached_property, lru_cache
from typing import Any

import torch

from . import build, probe
from .environment import environment
from .gpus import UnsupportedGpuError, gpu_for
from .jit.driver import Device, Launcher
from .plans.base import Plan, Target

# Checked and planned calls, by all that their checks and plans depend on. Emptied when full.
prepared: dict[Hashable, Any] = {}
MAX_PREPARED = 4096

runtimes: dict[torch.device, "Runtime"] = {}


class Runtime:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.card = gpu_for(device.capability, device.sms)
        self.gpu = environment().emulate or self.card  # the one that plans are made for
        self.sms = min(self.gpu.sms, self.card.sms)
        self.tensor_map = lru_cache(maxsize=1024)(device.tensor_map)
        self._functions: dict[Plan, Any] = {}

    @cached_property
    def target(self) -> Target:
        return Target(self.card.arch, self.card.is_sm12x and probe.block_scaled_mma_works(self.device, self.card.arch))

    def launcher(self, plan: Plan, grid: int) -> Launcher:
        if plan not in self._functions:
            self._functions[plan] = self.device.load(plan.source(self.target), build.cubin, plan.smem_bytes)
        return self.device.launcher(self._functions[plan], grid, plan.threads, plan.smem_bytes, plan.cluster)


def current_device() -> torch.device:
    if not torch.cuda.is_available():
        raise UnsupportedGpuError(f"torch {torch.__version__} sees no CUDA GPU")
    return torch.device("cuda", torch.cuda.current_device())


def runtime_for(device: torch.device) -> Runtime:
    if device not in runtimes:
        runtimes[device] = Runtime(Device(device.index))
    return runtimes[device]


def remember(key: Hashable, call: Any) -> Any:
    if len(prepared) >= MAX_PREPARED:
        prepared.clear()
    prepared[key] = call
    return call
