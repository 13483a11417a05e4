"""Show the GPU, driver, compiler, cache, settings and clients, and how to fix what is wrong with each."""

import argparse
import os
import platform
import stat
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import torch

from ..base.environment import VARIABLES, environment, unknown_variables
from ..base.gpus import GPUS, gpu_for
from ..core import build, calibration, tuned_plans
from ..jit import cache, driver, nvrtc
from . import USER_ERRORS


class Fault(str):
    """A line that tells of something to fix."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


def _software() -> Iterator[str]:
    ours = _version("sm12x-gemm") or "(not installed, run from a checkout)"
    yield f"sm12x-gemm {ours}, Python {platform.python_version()} on {platform.machine()}, torch {torch.__version__}"


def _driver() -> Iterator[str]:
    if not (version := driver.driver_version()):
        yield "none. Kernels can be compiled here (`sm12x-gemm prewarm --gpu NAME`), but not run"
        return
    yield "runs CUDA {}.{}".format(*version)
    if not torch.version.cuda:
        yield Fault("this build of torch has no CUDA. Install a CUDA build of torch.")
    elif int(torch.version.cuda.partition(".")[0]) > version[0]:
        yield Fault(
            f"torch needs CUDA {torch.version.cuda}. Update the driver, or install torch for CUDA {version[0]}."
        )


def _cards() -> list[tuple[str, tuple[int, int], int]]:
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    return [(card.name, (card.major, card.minor), card.multi_processor_count) for card in found]


def _gpus() -> Iterator[str]:
    if not _cards():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        yield "none visible" + ("" if hidden is None else f" (CUDA_VISIBLE_DEVICES={hidden!r})")
    for index, (name, capability, sms) in enumerate(_cards()):
        try:
            gpu = gpu_for(capability, sms, name)
            yield f"{index}: {name}, {gpu.arch}, {sms} SMs: --gpu {gpu.name}"
        except USER_ERRORS as error:
            yield Fault(f"{index}: {name}: {error}")


def _compilers() -> Iterator[str]:
    yield from (f"{compiler} in {compiler.folder}" for compiler in nvrtc.installed())
    supported = dict.fromkeys(gpu.arch for gpu in GPUS.values())
    local = {"sm_{}{}a".format(*capability) for _, capability, _ in _cards()}
    for arch in [arch for arch in supported if arch in local] or supported:
        yield f"{arch} compiles with {nvrtc.working_compiler(arch)}"


def _cache() -> Iterator[str]:
    root = build.required_cache_dir()
    sizes = [path.stat().st_size for path in cache.files(root) if path.suffix == ".cubin"]
    yield f"{root}: {len(sizes)} kernels, {sum(sizes) / 1e6:.1f} MB"
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        # An image's prewarmed cache is often read-only by design.
        yield (str if sizes else Fault)("it is not writable, so new kernels are not kept. Set SM12X_GEMM_CACHE_DIR.")
    elif nearest == root and root.stat().st_mode & stat.S_IWOTH:
        yield Fault("any user can write to it, and it holds code. Remove that right with `chmod o-w`.")


def _tuning() -> Iterator[str]:
    file = tuned_plans.FILE.path()
    if file and (file.exists() or environment().tuning):
        gpus = [choice.gpu for choice in tuned_plans.FILE.read(file)]
        yield f"{file}: " + (", ".join(f"{gpus.count(gpu)} plans for {gpu}" for gpu in sorted(set(gpus))) or "no plans")
    else:
        yield "none. `sm12x-gemm tune` finds faster plans for this card"


def _calibration() -> Iterator[str]:
    file = calibration.FILE.path()
    cards = calibration.FILE.read(file) if file and (file.exists() or environment().calibration) else []
    if not cards:
        yield "none. `sm12x-gemm calibrate` fits the planner's estimates to this card"
    for card in cards:
        yield f"{file}: {card.gpu} ({card.device}), {card.read_gb_s:.0f} GB/s, {card.fp8_tflops:.0f} TFLOPS"


def _settings() -> Iterator[str]:
    yield from [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ] or ["all at their defaults"]
    yield from map(Fault, unknown_variables())
    environment()


def _clients() -> Iterator[str]:
    found = {name: version for name in ("vllm", "sglang", "deep-gemm", "sgl-deep-gemm") if (version := _version(name))}
    yield ", ".join(map(" ".join, found.items())) or "no vLLM, SGLang or DeepGEMM found"
    if "vllm" in found:
        # Looked for on disk, as importing vLLM takes seconds and may fail.
        folders = [
            Path(str(each.locate_file("vllm/third_party/deep_gemm"))) for each in metadata.distributions(name="vllm")
        ]
        if folders and (folders[0] / "__init__.py").exists():
            yield f"vLLM bundles DeepGEMM in {folders[0]}"
        points = metadata.entry_points(group="vllm.general_plugins")
        plugin = next((point.name for point in points if point.module.startswith("sm12x_gemm")), None)
        if plugin is None:
            yield Fault("vLLM will not find the plugin. Install sm12x-gemm with pip, in vLLM's environment.")
        elif plugin not in os.environ.get("VLLM_PLUGINS", plugin).split(","):
            yield Fault(f"VLLM_PLUGINS leaves the plugin out. Add {plugin} to it.")
        if environment().takeover is False:
            yield Fault("SM12X_GEMM_TAKEOVER turns the plugin off. Unset it.")
        if os.environ.get("VLLM_USE_DEEP_GEMM", "").strip() == "0":
            yield Fault("VLLM_USE_DEEP_GEMM=0 keeps vLLM's GEMMs off this library. Unset it.")
    if "sglang" in found:
        yield "SGLang uses this library only when it is started through `sm12x-gemm run`"
        if os.environ.get("SGLANG_ENABLE_JIT_DEEPGEMM", "").strip().lower() in ("0", "false"):
            yield Fault("SGLANG_ENABLE_JIT_DEEPGEMM keeps SGLang off this library. Unset it.")


def _lines(section: Callable[[], Iterator[str]]) -> Iterator[str]:
    try:
        yield from section()
    except USER_ERRORS as error:
        yield Fault(error)


def run(args: argparse.Namespace) -> int:
    sections = {"software": _software, "driver": _driver, "GPUs": _gpus, "compiler": _compilers}
    sections |= {"settings": _settings, "cache": _cache, "calibration": _calibration, "tuning": _tuning}
    sections |= {"clients": _clients}
    faults = set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each is a line of the report instead
        for title, section in sections.items():
            for number, line in enumerate(_lines(section)):
                text = line
                if isinstance(line, Fault):
                    text = "not known until the problem above is fixed" if line in faults else f"PROBLEM: {line}"
                    faults.add(line)
                print(f"{'' if number else title:13}{text}")
    return int(bool(faults))
