"""Random checkpoints of a small Qwen3 MoE model in each format, with the float64 weights that they stand for."""

import json
from functools import cache

import torch
from vllm_host import dequantised
from vllm_models import QWEN3

from sm12x_gemm import reference

LAYER = "model.layers.0."
_NVFP4 = {"quant_method": "modelopt", "group_size": 16, "ignore": [f"{LAYER}mlp.gate"]}
QUANTISATIONS = {
    "fp8": QWEN3["quantization_config"],
    "mxfp4": QWEN3["quantization_config"] | {"store_dtype": "mxfp4"},
    "nvfp4": _NVFP4 | {"quant_algo": "NVFP4"},
    "nvfp4-a16": _NVFP4 | {"quant_algo": "W4A16_NVFP4"},
    "bf16": None,
}


def _encoded(weight, form):
    """The tensors by their names' ends, and their values."""
    if form == "bf16":
        return {"weight": weight.bfloat16()}, weight.bfloat16().double()
    if form == "fp8":
        values, scales = reference.per_block_cast_to_fp8(weight, False)
        return {"weight": values, "weight_scale_inv": scales}, dequantised(values, scales, (128, 128))
    if form == "mxfp4":
        values, scales = reference.per_token_cast_to_fp4(weight, True, 32)
        values, scales = values.view(torch.uint8), scales.to(torch.float8_e8m0fnu).view(torch.uint8)
        return {"weight": values, "weight_scale": scales}, dequantised(values, scales, (1, 32))
    values, scales, whole = reference.cast_to_nvfp4(weight)
    tensors = {"weight": values, "weight_scale": scales, "weight_scale_2": whole}
    tensors |= {"input_scale": torch.tensor(0.01)} if form == "nvfp4" else {}
    return tensors, dequantised(values, scales, (1, 16)) * whole


def qwen3(form, seed=0, **changes):
    """The fields of config.json, the checkpoint, and each linear module's weight."""
    return tuple(map(dict, _qwen3(form, seed, json.dumps(changes))))


@cache
def _qwen3(form, seed, changes):
    fields = QWEN3 | {"quantization_config": QUANTISATIONS[form]} | json.loads(changes)
    hidden, width, generator = fields["hidden_size"], fields["moe_intermediate_size"], torch.manual_seed(seed)
    dense = "fp8" if form == "mxfp4" else form
    modules = {f"{LAYER}self_attn.{part}_proj": (hidden, hidden, dense) for part in "qkvo"}
    modules["model.embed_tokens"] = fields["vocab_size"], hidden, "bf16"
    modules["lm_head"] = fields["vocab_size"], hidden, form if form.startswith("nvfp4") else "bf16"
    is_dense = fields["model_type"] == "qwen3"
    for mlp in ["mlp"] if is_dense else [f"mlp.experts.{expert}" for expert in range(fields["num_experts"])]:
        for part, shape in (("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width))):
            modules[f"{LAYER}{mlp}.{part}_proj"] = *shape, form
    if not is_dense:
        modules[f"{LAYER}mlp.gate"] = fields["num_experts"], hidden, "bf16"

    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden, "self_attn.q_norm": 128}
    checkpoint = {
        f"{LAYER}{name}.weight": torch.ones(size) for name, size in (norms | {"self_attn.k_norm": 128}).items()
    }
    checkpoint["model.norm.weight"], exact = torch.ones(hidden), {}
    for name, (n, k, kind) in modules.items():
        # A scale that is taken from another block, or from another part of a fused weight, then shows.
        sizes = 0.5 + torch.rand(-(-n // 128), -(-k // 128), generator=generator)
        weight = torch.randn(n, k, generator=generator) * torch.kron(sizes, torch.ones(128, 128))[:n, :k] / k**0.5
        tensors, exact[name.removeprefix(LAYER)] = _encoded(weight * (2 if "k_proj" in name else 1), kind)
        checkpoint |= {f"{name}.{end}": tensor for end, tensor in tensors.items()}
        if fields.get("attention_bias") and "self_attn" in name and "o_proj" not in name:
            checkpoint[f"{name}.bias"] = torch.randn(n, generator=generator).bfloat16()
    return fields, checkpoint, exact
