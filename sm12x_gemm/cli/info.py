"""Show the GPU, driver, compiler, cache, settings and clients, and how to fix what is wrong with each."""

import argparse
import os
import platform
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path

import torch

from ..base.environment import PARTS, SHARED_PARTS, VARIABLES, environment, unknown_variables
from ..base.gpus import GPUS, gpu_for
from ..clients.sglang import reach as in_sglang
from ..clients.vllm import reach as in_vllm
from ..core import build, calibration, support, tuned_plans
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


def _why_not_loaded(engine: str, group: str, variable: str, allowed: Iterable[str] | None) -> Fault | None:
    """`allowed` has the names in the engine's `variable` that lists plugins, and is None if that allows all."""
    if (point := in_vllm.entry_point(group)) is None:
        return Fault(f"{engine} will not find the plugin. Install sm12x-gemm again with pip, in its environment.")
    if allowed is not None and point.name not in allowed:
        return Fault(f"{variable} leaves the plugin out. Add {point.name} to it.")
    return Fault("SM12X_GEMM_TAKEOVER turns the plugin off. Unset it.") if environment().takeover is False else None


def _first_capability() -> tuple[int, int] | None:
    return next((capability for _, capability, _ in _cards()), None)


def _the_parts(parts: tuple[str, ...]) -> str:
    on = [part for part in parts if part not in environment().disable]
    if len(on) == len(parts):
        return "the layers that it can run"
    return f"{'only ' + ', '.join(on) if on else 'no layers'}, because of SM12X_GEMM_DISABLE"


def _vllm_verdict(version: str) -> str:
    capability, listed = _first_capability(), os.environ.get("VLLM_PLUGINS")
    allowed = None if listed is None else listed.split(",")
    if fault := _why_not_loaded("vLLM", "vllm.general_plugins", "VLLM_PLUGINS", allowed):
        return fault
    if (reason := in_vllm.why_plugin_stays_out(capability)) or capability is None:
        return f"in vLLM the plugin will not act: {reason and reason[1]}"
    if capability[0] == 12 and in_vllm.is_before(version, in_vllm.FIRST_WITH_SM12X):
        return Fault(f"{in_vllm.UPGRADE}.")
    calls = "DeepGEMM's calls"
    if capability[0] != 12 and not environment().takeover:
        calls += " if DeepGEMM itself does not work"
    if os.environ.get("VLLM_USE_DEEP_GEMM", "").strip() == "0":
        calls = "the few of DeepGEMM's calls that VLLM_USE_DEEP_GEMM=0 leaves on"
    if excuse := in_vllm.why_no_parts(version, capability):
        return f"in vLLM the plugin will take only {calls}: {excuse}"
    caveat = "" if in_vllm.is_tested(version) else ". This version is untested, so each part must pass a trial first"
    return f"in vLLM the plugin will take {calls}, and {_the_parts(PARTS)}{caveat}"


def _vllm(version: str) -> Iterator[str]:
    # Looked for on disk, as importing vLLM takes seconds and may fail.
    folder = Path(str(metadata.distribution("vllm").locate_file("vllm/third_party/deep_gemm")))
    if (folder / "__init__.py").exists():
        yield f"vLLM bundles DeepGEMM in {folder}"
    yield _vllm_verdict(version)


def _sglang_verdict(version: str) -> str:
    allowed = [name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",") if name.strip()] or None
    if fault := _why_not_loaded("SGLang", "sglang.srt.plugins", "SGLANG_PLUGINS", allowed):
        return fault
    if (capability := _first_capability()) is None:
        return "in SGLang the plugin will not act: SGLang sees no NVIDIA GPU"
    reason = support.for_capability(capability).reason.rstrip(".") or in_sglang.why_not_this_gpu(capability)
    if reason := reason or in_sglang.why_not_this_release(version):
        return f"in SGLang the plugin will not act: {reason}"
    return f"in SGLang the plugin will take {_the_parts(SHARED_PARTS)}"


def _sglang(version: str) -> Iterator[str]:
    yield _sglang_verdict(version)
    if os.environ.get("SGLANG_ENABLE_JIT_DEEPGEMM", "").strip().lower() in ("0", "false"):
        yield "SGLANG_ENABLE_JIT_DEEPGEMM turns SGLang's DeepGEMM calls off, which costs the plugin no layer"
    else:
        yield "SGLang's DeepGEMM calls come here only if it is started through `sm12x-gemm run`"


def _clients() -> Iterator[str]:
    found = {name: version for name in ("vllm", "sglang", "deep-gemm", "sgl-deep-gemm") if (version := _version(name))}
    yield ", ".join(map(" ".join, found.items())) or "no vLLM, SGLang or DeepGEMM found"
    for name, lines in (("vllm", _vllm), ("sglang", _sglang)):
        if name in found:
            yield from lines(found[name])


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
