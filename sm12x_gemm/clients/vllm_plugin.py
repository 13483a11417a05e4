"""The vllm.general_plugins entry point: whether to take DeepGEMM's place, and the one line that says so.

It runs in each of vLLM's processes, some of which fork later, so nothing here may initialise CUDA.
"""

import importlib
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import __version__
from ..base.environment import environment
from ..core import support
from . import alias, vllm_hooks, vllm_imports, vllm_model, vllm_warm_up

# What the first process found, for those that it starts.
REQUANTISE, WORKING = "_SM12X_GEMM_REQUANTISE", "_SM12X_GEMM_DEEP_GEMM_WORKS"
IMPORT_SECONDS = 120

_done = False


def _inherited(variable: str, find_out: Callable[[], bool]) -> bool:
    if variable not in os.environ:
        os.environ[variable] = str(int(find_out()))
    return os.environ[variable] == "1"


def _has_nvcc() -> bool:
    gate: Any = importlib.import_module(vllm_hooks.GATE)
    if all(hasattr(gate, name) for name in vllm_hooks.NVCC_CHECK):
        nvcc = gate._deep_gemm_nvcc_path()
        return nvcc is not None and (gate._nvcc_version(nvcc) or (12, 9)) >= (12, 9)
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return any(map(shutil.which, [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]))


def _imports(name: str) -> bool:
    """Tried in another process, because some DeepGEMM versions initialise CUDA as they load."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None or spec.origin.startswith(alias.FOLDER):
        return False
    command = [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; import {name}", *sys.path]
    return subprocess.run(command, capture_output=True, timeout=IMPORT_SECONDS).returncode == 0


def _deep_gemm_works() -> bool:
    return _has_nvcc() and any(map(_imports, ("deep_gemm", "vllm.third_party.deep_gemm")))


def _reason_to_stay_out(platform: Any, asked: bool | None) -> tuple[int, str] | None:
    if asked is False:
        return logging.INFO, "SM12X_GEMM_TAKEOVER is 0"
    if not platform.is_cuda() or (capability := platform.get_device_capability()) is None:
        return logging.INFO, "vLLM sees no NVIDIA GPU"
    major, minor = capability
    if not asked and major not in (9, 12):
        return logging.INFO, f"on compute capability {major}.{minor} it runs only with SM12X_GEMM_TAKEOVER=1"
    if not (verdict := support.for_capability((major, minor))):
        return logging.WARNING, verdict.reason.rstrip(".")
    if major == 12 and vllm_hooks.predates_sm12x(platform):
        return logging.WARNING, "this vLLM sends nothing to DeepGEMM on SM12x. Upgrade vLLM to 0.24 or newer"
    if not asked and major == 9 and _inherited(WORKING, _deep_gemm_works):
        return logging.INFO, "DeepGEMM works here. SM12X_GEMM_TAKEOVER=1 replaces it"
    return None


def _take_parts_at_load(base_loader: ModuleType, requantise: bool) -> None:
    try:
        vllm_model.hook_into(base_loader, requantise, _say)
    except AttributeError as error:
        _say(logging.WARNING, f"gets only DeepGEMM's calls, as it cannot follow this vLLM's model loader: {error}")


def _take_over(platform: Any, envs: Any) -> tuple[int, str]:
    # vLLM sets this variable itself for some checkpoints, so only its first process can tell that the user did.
    requantise = _inherited(
        REQUANTISE, lambda: "VLLM_USE_DEEP_GEMM_E8M0" in os.environ and envs.VLLM_USE_DEEP_GEMM_E8M0
    )
    environment.cache_clear()  # a program may have set VLLM_BATCH_INVARIANT since its first call

    vllm_hooks.forget_deep_gemm()
    alias.install()
    alias.leave_padding()
    vllm_hooks.pass_on_to_workers(envs, REQUANTISE, alias.IMPLIED)
    vllm_hooks.pad_experts_to_128(platform, envs)
    vllm_warm_up.build_ahead(getattr(envs, "VLLM_DEEP_GEMM_WARMUP", "relax") != "skip")
    losses: list[str | None] = []
    if not envs.VLLM_USE_DEEP_GEMM:
        mode, work = "off", "only for the calls that VLLM_USE_DEEP_GEMM=0 leaves on"
    elif loss := vllm_hooks.open_gate():
        mode, work = "shut", "for the indexer and einsum only"
        losses.append(loss)
    elif requantise:
        mode, work = "requantised", "with weights requantised, as VLLM_USE_DEEP_GEMM_E8M0=1 asks"
    elif loss := vllm_hooks.keep_weights():
        mode, work = "requantised", "but vLLM may requantise weights"
        losses.append(loss)
    else:
        mode, work = "exact", "with weights and scales as the checkpoint stores them"
        losses.append(vllm_hooks.admit_qwen(platform))
    losses.append(vllm_hooks.mark_compile_cache(envs, f"{__version__} {mode}"))
    vllm_imports.when_imported(vllm_model.LOADER, lambda module: _take_parts_at_load(module, requantise))
    text = ". ".join([f"replaces DeepGEMM, {work}", *filter(None, losses)])
    return logging.WARNING if any(losses) else logging.INFO, text


def _say(level: int, text: str) -> None:
    line = f"sm12x_gemm {__version__} {text}."
    # vLLM 0.35 loads plugins before it sets up its log.
    if logging.getLogger("vllm").handlers:
        logging.getLogger("vllm.sm12x_gemm").log(level, line)
    else:
        print(line, file=sys.stderr)


def register() -> None:
    global _done
    if _done:
        return
    asked = environment().takeover
    _done = True
    try:
        platform = importlib.import_module("vllm.platforms").current_platform
        if reason := _reason_to_stay_out(platform, asked):
            _say(reason[0], f"is not in use: {reason[1]}")
        else:
            _say(*_take_over(platform, importlib.import_module("vllm.envs")))
    except Exception as error:  # vLLM lets a plugin's exception end the server
        _say(logging.WARNING, f"could not set itself up in this vLLM: {error!r}. SM12X_GEMM_TAKEOVER=0 turns it off")
