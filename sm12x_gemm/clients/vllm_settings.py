"""The settings and models for which a whole part stays with vLLM, each with the reason for the start-up line."""

import importlib
from typing import Any

import torch

from ..base.environment import environment
from . import parts

# Another release may give the same private names another meaning, which no look-up would notice.
TESTED_VERSIONS = ((0, 35), (0, 36))
# vLLM's other hand-written models run kernels of their own on weights that its backends have repacked.
KNOWN_PACKAGES = ("deepseek_v32", "deepseek_v4", "qwen3_5")
# These hand over a checkpoint's tensors. Others may hand over what a backend has made of them.
PLAIN_LOADERS = ("DefaultModelLoader", "DummyModelLoader", "RunaiModelStreamerLoader")


def first(reasons: dict[str, object]) -> str | None:
    """The first reason whose condition holds."""
    return next((reason for reason, holds in reasons.items() if holds), None)


def is_sm12x() -> bool:
    return importlib.import_module("vllm.platforms").current_platform.get_device_capability().major == 12


def why_no_part(model_config: Any) -> str | None:
    vllm = importlib.import_module("vllm")
    if vllm.__version_tuple__[:2] not in TESTED_VERSIONS:
        return f"the parts need vLLM 0.35 or 0.36, and this is {vllm.__version__}"
    dtype = model_config.dtype
    return first(
        {
            "this GPU needs SM12X_GEMM_TAKEOVER=1": not (is_sm12x() or environment().takeover),
            f"the model's dtype is {dtype}, not bfloat16": dtype != torch.bfloat16,
        }
    )


def why_unknown(model: torch.nn.Module) -> str | None:
    if not type(model).__module__.startswith("vllm."):
        return f"{type(model).__name__} is not one of vLLM's own models"
    paths = [type(module).__module__.split(".") for module in model.modules()]
    packages = [path[2] for path in paths if path[:2] == ["vllm", "models"] and path[2] not in KNOWN_PACKAGES]
    return f"vllm.models.{packages[0]} has not been tested" if packages else None


def why_switched_off(part: str, settings: dict[str, object] | None = None) -> str | None:
    uses_deep_gemm = importlib.import_module("vllm.envs").VLLM_USE_DEEP_GEMM
    return parts.why_unwanted(part, settings) or (None if uses_deep_gemm else "VLLM_USE_DEEP_GEMM is 0")


def why_weights_stay(config: Any, loader: object) -> str | None:
    """For the parts that read a layer's weights as the checkpoint stores them."""
    offload, loaders = config.offload_config, {kind.__name__ for kind in type(loader).__mro__}
    return first(
        {
            "LoRA is on": config.lora_config is not None,
            "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "weight transfer is on": config.weight_transfer_config is not None,
            f"--load-format is {config.load_config.load_format}": loaders.isdisjoint(PLAIN_LOADERS),
        }
    )


def why_context_is_split(config: Any) -> str | None:
    parallel = config.parallel_config
    is_split = parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
    return "context parallelism is on" if is_split else None
