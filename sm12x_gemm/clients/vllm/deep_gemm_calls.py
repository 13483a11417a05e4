"""The changes that send vLLM's DeepGEMM calls here. One that this vLLM forbids returns a sentence to say so."""

import importlib
import os
import sys
from typing import Any

from ...base.environment import VARIABLES
from .. import seams
from ..seams import ChangedSeamError, Seam
from . import reach
from .model import LAYERS

GATE = "vllm.utils.deep_gemm"
EXCLUDED = "_DEEPGEMM_BLACKWELL_EXCLUDED_MODEL_TYPES"
# From 0.35 on, vLLM looks for the nvcc that DeepGEMM would need.
NVCC_CHECK = (
    Seam(f"{GATE}:_deep_gemm_nvcc_path", hook=lambda theirs: "nvcc"),
    Seam(f"{GATE}:_nvcc_version", hook=lambda theirs, nvcc: None),
)
BEST_ALIGNMENT = Seam(f"{GATE}:get_theoretical_mk_alignment_for_contiguous_layout", hook=lambda *sizes, **named: 128)
# The kernels apply any float32 scale exactly, so weights need not be rounded again to suit a power of two.
REQUANTISER = Seam(
    f"{LAYERS}.quantization.utils.fp8_utils:requant_weight_ue8m0_inplace", hook=lambda *tensors, **named: None
)


def predates_sm12x(platform: Any) -> bool:
    if hasattr(type(platform), "support_deep_gemm"):  # the instance claims to have every attribute
        return not platform.support_deep_gemm()
    return reach.is_before(importlib.import_module("vllm").__version__, reach.FIRST_WITH_SM12X)


def forget_deep_gemm() -> None:
    """Drops what vLLM may have found out about DeepGEMM before the plugin ran."""
    gate = importlib.import_module(GATE)
    for name, value in list(vars(gate).items()):
        if name.startswith("_") and name.endswith("_impl"):
            setattr(gate, name, None)
        elif hasattr(type(value), "cache_clear"):
            value.cache_clear()
        elif isinstance(value, type) and hasattr(value, "_oracle_cache"):
            value._oracle_cache = None
    if has_module := getattr(sys.modules.get("vllm.utils.import_utils"), "_has_module", None):
        has_module.cache_clear()


def pass_on_to_workers(envs: Any, *more: str) -> None:
    """Ray's workers get only the variables that vLLM lists. None of these changes a compiled graph."""
    getattr(envs, "environment_variables", {}).update(dict.fromkeys((*VARIABLES, *more), lambda: None))


def open_gate() -> str | None:
    seams.hook(*filter(Seam.exists, NVCC_CHECK))
    is_open = importlib.import_module(GATE).is_deep_gemm_supported()
    forget_deep_gemm()
    if is_open:
        return None
    gone = " or ".join(str(seam) for seam in NVCC_CHECK if not seam.exists())
    return "vLLM's is_deep_gemm_supported() stays false" + (f", and there is no {gone}" if gone else "")


def pad_experts_to_128(platform: Any, envs: Any) -> None:
    """Unless scales are packed, vLLM's kernel between a MoE layer's two GEMMs asserts a multiple of 128 rows."""
    packed = platform.get_device_capability().major > 9 and envs.VLLM_USE_DEEP_GEMM_E8M0
    if not packed and BEST_ALIGNMENT.exists():
        seams.hook(BEST_ALIGNMENT)


def keep_weights() -> str | None:
    try:
        seams.hook(REQUANTISER)
    except ChangedSeamError as error:
        return f"Its requantiser cannot be turned off, as {error}"
    return None


def admit_qwen(platform: Any) -> str | None:
    """vLLM bars Qwen3.5 and 3.6 on Blackwell because of the requantisation, so this must follow keep_weights."""
    excluded = getattr(importlib.import_module(GATE), EXCLUDED, None)
    if not isinstance(excluded, set | dict):
        barred = platform.get_device_capability().major > 9
        return f"{GATE} has no {EXCLUDED}, so Qwen3.5 and 3.6 may run on other kernels" if barred else None
    remove = excluded.remove if isinstance(excluded, set) else excluded.pop
    for model_type in [name for name in excluded if name.startswith("qwen3_5")]:
        remove(model_type)
    return None


def mark_compile_cache(envs: Any, mark: str) -> str | None:
    """A graph holds the choice of kernel and the scales' layout, and vLLM's key for it knows nothing of plugins."""
    if hasattr(envs, "compile_factors") and hasattr(envs, "environment_variables"):
        envs.environment_variables["SM12X_GEMM"] = lambda: mark
    elif hasattr(envs, "compute_hash"):
        compute_hash = envs.compute_hash
        envs.compute_hash = lambda: f"{compute_hash()} sm12x_gemm {mark}"
    else:
        os.environ.setdefault("VLLM_DISABLE_COMPILE_CACHE", "1")
        return "vllm.envs has no compile_factors, so vLLM's compile cache is turned off"
    return None
