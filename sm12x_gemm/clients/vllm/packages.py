"""vLLM's hand-written models whose code has been read, and the layers in them that this code keeps to itself.

Such a model may run kernels of its own on a layer's weights as vLLM has repacked them. Most of those routes ask at
each call for the layer's kernel or its `_input_quant_key`, and so close once the layer is taken. The rest are here.
"""

from collections.abc import Iterator, Mapping
from typing import Any

READ = ("deepseek_v32", "deepseek_v4", "deepseek_v41", "glm5next", "minimax_m3", "nemotron_h", "qwen3_5", "qwen4_exp")
# On SM100 these settle, as they are built, on fused GEMMs that read swizzled scales.
NOT_ON_SM100 = ("deepseek_v41", "minimax_m3")


def why_unread(root: Any, capability: tuple[int, int]) -> str | None:
    if not type(root).__module__.startswith("vllm."):
        return f"{type(root).__name__} is not one of vLLM's own models"
    paths = (type(module).__module__.split(".") for module in root.modules())
    for package in dict.fromkeys(path[2] for path in paths if path[:2] == ["vllm", "models"]):
        if package not in READ:
            return f"vllm.models.{package} has not been tested"
        if package in NOT_ON_SM100 and capability[0] == 10:
            return f"vllm.models.{package} has kernels of its own for this GPU"
    return None


def why_decode_is_its_own(root: Any, additional_config: object) -> str | None:
    """GLM-5.3, DeepSeek V4.1 and MiniMax-M3 each have a second decode loop, which calls no layer and reads them all."""
    asked = isinstance(additional_config, Mapping) and additional_config.get("decode_backend") == "latency_specialized"
    if asked or any(getattr(module, "specialized_decode_config", None) for module in root.modules()):
        return "the model decodes with kernels of its own, as decode_backend in --additional-config allows"
    return None


def kept_layers(modules: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    for module in modules.values():
        kind = type(module).__name__
        # DeepSeek V4.1 with data parallelism or a pooled table.
        if kind == "Engram" and module._batch is not None:
            yield module.wkv, "the engram tables quantise its tokens"
        # Qwen3.8-Flash-Next's hyper-connections.
        if kind == "GatedResidual":
            fused = {
                "input_mix_weight_down_block_inject": getattr(module, "_use_hc_down_silu", False),
                "input_mix_weight_up": getattr(module, "_use_hc_up_gate_mix_small_m", False),
            }
            reason = "the model fuses it with its gate"
            yield from ((getattr(module, name), reason) for name, is_fused in fused.items() if is_fused)
