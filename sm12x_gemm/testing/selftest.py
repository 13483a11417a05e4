"""Runs every operation's samples on a GPU against the reference."""

import os
import platform
import time
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

import torch

from .. import __version__
from ..base.environment import VARIABLES
from ..core import runtime
from ..jit import driver, nvrtc
from .cases import Sizes, samples

SIZES = Sizes()


@dataclass(frozen=True, slots=True)
class Result:
    name: str
    kernels: list[str]
    plans: list[str]
    seconds: float
    error_share: float | None  # of what the MMA core is allowed
    failure: str | None


def names() -> list[str]:
    return list(samples(SIZES))


def check(name: str, device: torch.device) -> Result:
    gpu_runtime, make = runtime.runtime_for(device), samples(SIZES)[name]
    start, share, failure = time.perf_counter(), None, None
    runtime.forget_calls()  # so that each plan is seen as it is prepared
    with mock.patch.object(gpu_runtime, "launcher", wraps=gpu_runtime.launcher) as launcher:
        try:
            case = make(device)
            case.run()
            share = case.check(launcher.call_args.args[0])
        except Exception as error:  # whatever went wrong belongs in the report
            failure = f"{type(error).__name__}: {error}"
    plans = [call.args[0] for call in launcher.call_args_list]
    kernels = [plan.kernel for plan in plans]
    return Result(name, kernels, list(map(repr, plans)), time.perf_counter() - start, share, failure)


def run(device: torch.device) -> Iterator[Result]:
    return (check(name, device) for name in names())


def machine(device: torch.device) -> dict[str, str]:
    """What a maintainer needs to know about where the checks ran."""
    gpu_runtime, cuda = runtime.runtime_for(device), driver.driver_version()
    if gpu_runtime.target.block_scaled:
        instructions = "in use"
    else:
        instructions = (
            "NOT in use: they disagreed with their stand-ins" if gpu_runtime.card.is_sm12x else "not on this GPU"
        )
    return {
        "sm12x-gemm": __version__,
        "GPU": f"{gpu_runtime.device.name}, {gpu_runtime.card.arch}, {gpu_runtime.card.sms} SMs",
        "Plans for": gpu_runtime.gpu.name + ", calibrated" * gpu_runtime.gpu.is_calibrated,
        "Block-scaled MMAs": instructions,
        "Clusters": f"up to {gpu_runtime.max_cluster} blocks" if gpu_runtime.max_cluster > 1 else "NOT in use",
        "Driver": "CUDA {}.{}".format(*cuda) if cuda else "none",
        "Compiler": str(nvrtc.compiler_for(gpu_runtime.card.arch)),
        "torch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Variables": " ".join(f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ) or "none",
    }
