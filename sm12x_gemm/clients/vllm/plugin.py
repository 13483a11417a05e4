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
from functools import partial
from typing import Any

from ... import __version__
from ...base.environment import environment
from .. import alias
from ..seams import Seam
from . import deep_gemm_calls, imports, loader, reach, warm_up
from .log import say
from .model import LOADER, variable

# What the first process found, for those that it starts.
REQUANTISE, WORKING = "_SM12X_GEMM_REQUANTISE", "_SM12X_GEMM_DEEP_GEMM_WORKS"
IMPORT_SECONDS = 120

_done = False
why_not_in_use: str | None = None  # what `register` has found


def _inherited(name: str, find_out: Callable[[], bool]) -> bool:
    if name not in os.environ:
        os.environ[name] = str(int(find_out()))
    return os.environ[name] == "1"


def _has_nvcc() -> bool:
    if all(map(Seam.exists, deep_gemm_calls.NVCC_CHECK)):
        path, version_of = map(Seam.find, deep_gemm_calls.NVCC_CHECK)
        return (nvcc := path()) is not None and (version_of(nvcc) or (12, 9)) >= (12, 9)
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
    found = platform.get_device_capability() if asked is not False and platform.is_cuda() else None
    if (reason := reach.why_plugin_stays_out(found and (found.major, found.minor))) or found is None:
        return reason
    if found.major == 12 and deep_gemm_calls.predates_sm12x(platform):
        return logging.WARNING, reach.UPGRADE
    if not asked and found.major == 9 and _inherited(WORKING, _deep_gemm_works):
        return logging.INFO, "DeepGEMM works here. SM12X_GEMM_TAKEOVER=1 replaces it"
    return None


def requantises() -> bool:
    """Whether the user has asked for FP8 weights to be requantised for DeepGEMM's calls, and those are on."""
    return os.environ.get(REQUANTISE) == "1" and bool(variable("VLLM_USE_DEEP_GEMM"))


def _take_over(platform: Any, envs: Any) -> tuple[int, str]:
    # vLLM sets this variable itself for some checkpoints, so only its first process can tell that the user did.
    requantise = _inherited(
        REQUANTISE, lambda: "VLLM_USE_DEEP_GEMM_E8M0" in os.environ and envs.VLLM_USE_DEEP_GEMM_E8M0
    )
    environment.cache_clear()  # a program may have set VLLM_BATCH_INVARIANT since its first call

    deep_gemm_calls.forget_deep_gemm()
    alias.install()
    alias.leave_padding()
    deep_gemm_calls.pass_on_to_workers(envs, REQUANTISE, alias.IMPLIED)
    deep_gemm_calls.pad_experts_to_128(platform, envs)
    warm_up.build_ahead(getattr(envs, "VLLM_DEEP_GEMM_WARMUP", "relax") != "skip")
    losses: list[str | None] = []
    if not envs.VLLM_USE_DEEP_GEMM:
        mode, work = "off", "only for the calls that VLLM_USE_DEEP_GEMM=0 leaves on. That setting costs no part"
    elif loss := deep_gemm_calls.open_gate():
        mode, work = "shut", "for the indexer and einsum only"
        losses.append(loss)
    elif requantise:
        mode, work = "requantised", "with weights requantised, as VLLM_USE_DEEP_GEMM_E8M0=1 asks"
    elif loss := deep_gemm_calls.keep_weights():
        mode, work = "requantised", "but vLLM may requantise weights"
        losses.append(loss)
    else:
        mode, work = "exact", "with weights and scales as the checkpoint stores them"
        losses.append(deep_gemm_calls.admit_qwen(platform))
    losses.append(deep_gemm_calls.mark_compile_cache(envs, f"{__version__} {mode}"))
    imports.when_imported(LOADER, partial(loader.hook_in, requantises()))
    text = ". ".join([f"replaces DeepGEMM, {work}", *filter(None, losses)])
    return logging.WARNING if any(losses) else logging.INFO, text


def register() -> None:
    global _done, why_not_in_use
    if _done:
        return
    asked = environment().takeover
    _done, why_not_in_use = True, None
    try:
        platform = importlib.import_module("vllm.platforms").current_platform
        if reason := _reason_to_stay_out(platform, asked):
            level, why_not_in_use = reason
            say(level, f"is not in use: {why_not_in_use}")
        else:
            say(*_take_over(platform, importlib.import_module("vllm.envs")))
    except Exception as error:  # vLLM lets a plugin's exception end the server
        why_not_in_use = f"the plugin could not set itself up: {error!r}"
        say(logging.WARNING, f"could not set itself up in this vLLM: {error!r}. SM12X_GEMM_TAKEOVER=0 turns it off")
