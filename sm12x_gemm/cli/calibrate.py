"""Time a fixed set of kernels on the local GPU, and store the figures that the planner's estimates need."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from ..core import build, calibration, runtime
from ..prewarm import inputs
from ..tuning import calibrator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=inputs.file, metavar="FILE", help="default: the calibration file that calls read")
    add("--jobs", type=inputs.count, metavar="N", help="parallel compiles (default: from cores and free memory)")


def _step(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    print(name, file=sys.stderr, flush=True)
    try:
        return function(*arguments)
    except torch.OutOfMemoryError:
        raise ValueError(f"the GPU has too little free memory for {name}. Calibrate it while it is idle.") from None


def run(args: argparse.Namespace) -> int:
    calibrator.require_plain_settings("calibrate")
    start, device = time.perf_counter(), runtime.current_device()
    gpu_runtime = runtime.runtime_for(device)
    file = args.output or calibration.FILE.path() or build.required_cache_dir()
    calibration.FILE.update(file)  # fails now, not after the work, if it cannot be read or written

    profile, name = gpu_runtime.profile, gpu_runtime.device.name
    if profile.emulated_on:
        print(f"EMULATED: these are not {profile.name}'s speeds, and what is stored is never used on that card.")
    result = calibrator.calibrate(device, _step, args.jobs)
    if result is None:
        raise ValueError("every plan gave a wrong result. Please report the output of `sm12x-gemm report`.")
    print("\n".join(result.lines()))
    for plan, reason in result.wrong.items():
        print(f"WRONG RESULT, please report it: {plan}: {reason}", file=sys.stderr)
    if result.wrong:
        raise ValueError(f"nothing was stored, as {len(result.wrong)} plans gave a wrong result.")
    if (result.speedup or 0) < calibrator.LEAST_SPEEDUP:
        print("Nothing was stored, as the default plans are faster on this card.")
        return 0
    calibration.FILE.update(file, [calibration.Calibration.of(result.gpu, name)])
    print(f"{profile.stored_name}: calibrated in {time.perf_counter() - start:.0f} s: {file}")
    print("Plans have changed, so prewarm again if you prewarm.")
    return 0
