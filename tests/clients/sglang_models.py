"""SGLang's models, cut down to one small layer, and checkpoints for them."""

import torch

from sm12x_gemm import reference
from sm12x_gemm.testing.inputs import Random
from sm12x_gemm.testing.weights import WEIGHT_FORMATS, draw_weight

HIDDEN, WIDTH, EXPERTS, TOP_K = 256, 128, 4, 2

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8["modules_to_not_convert"] = ["in_proj_a", "in_proj_b", "in_proj_ba", "visual"]
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head", "*.mlp.gate"]}

_COMMON = {
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "max_position_embeddings": 256,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "dtype": "bfloat16",
}
_DENSE = _COMMON | {"head_dim": 128}
_ROUTED = {"moe_intermediate_size": WIDTH, "num_experts_per_tok": TOP_K, "norm_topk_prob": True}
_DEEPSEEK = _COMMON | _ROUTED | {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
_DEEPSEEK |= {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 128, "qk_rope_head_dim": 64}
_DEEPSEEK |= {"first_k_dense_replace": 0, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc"}
_V3 = _DEEPSEEK | {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "scoring_func": "sigmoid"}
_INDEXER = {"index_topk": 64, "index_n_heads": 8, "index_head_dim": 128}
_V4 = _DEEPSEEK | _INDEXER | {"head_dim": 512, "num_key_value_heads": 1, "o_lora_rank": 128, "o_groups": 2}
_V4 |= {"hc_mult": 4, "compress_ratios": [0], "num_hash_layers": 0, "swiglu_limit": 10.0, "expert_dtype": "fp4"}
_V4 |= {"scoring_func": "sqrtsoftplus", "sliding_window": 128, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
_QWEN3_5 = _DENSE | {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_conv_kernel_dim": 4}
_QWEN3_5 |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_QWEN3_5 |= {"linear_num_value_heads": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN3_5 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}
_QWEN3_5_MOE = _QWEN3_5 | _ROUTED | {"num_experts": EXPERTS, "shared_expert_intermediate_size": WIDTH}
_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": HIDDEN}
_VISION |= {"deepstack_visual_indexes": []}

MODELS = {
    "DeepseekV3ForCausalLM": _V3 | {"model_type": "deepseek_v3"},
    "DeepseekV32ForCausalLM": _V3 | _INDEXER | {"model_type": "deepseek_v32"},
    "DeepseekV4ForCausalLM": _V4 | {"model_type": "deepseek_v4"},
    "GlmMoeDsaForCausalLM": _V3 | _INDEXER | {"model_type": "glm_moe_dsa"},
    "LlamaForCausalLM": _DENSE | {"model_type": "llama"},
    "MixtralForCausalLM": _DENSE | {"model_type": "mixtral", "num_local_experts": EXPERTS},
    "Qwen2ForCausalLM": _DENSE | {"model_type": "qwen2"},
    "Qwen3ForCausalLM": _DENSE | {"model_type": "qwen3"},
    "Qwen3MoeForCausalLM": _DENSE | _ROUTED | {"model_type": "qwen3_moe", "num_experts": EXPERTS},
    "Qwen3_5ForConditionalGeneration": {"model_type": "qwen3_5", "text_config": _QWEN3_5, "vision_config": _VISION},
    "Qwen3_5MoeForConditionalGeneration": {
        "model_type": "qwen3_5_moe",
        "text_config": _QWEN3_5_MOE,
        "vision_config": _VISION,
    },
}


def config(name, quantisation=FP8, **changes):
    """`name` is an architecture's, up to its "For"."""
    (architecture,) = [each for each in MODELS if each.startswith(f"{name}For")]
    stored = {"quantization_config": quantisation} if quantisation else {}
    return MODELS[architecture] | {"architectures": [architecture], "dtype": "bfloat16"} | stored | changes


class Checkpoint:
    """Random tensors by name, and in `exact`, on `device`, the float64 weight that each layer's tensors stand for."""

    def __init__(self, device, seed=0):
        self.device, self.random, self.tensors, self.exact = device, Random("cpu", seed), {}, {}

    def linear(self, name, n, k, form):
        parts = draw_weight(self.random, (n, k), WEIGHT_FORMATS[form])
        self.exact[name] = reference.dequantise_weight(*parts).to(self.device)
        if form == "mxfp4":
            parts = parts[0].view(torch.int8), parts[1].view(torch.float8_e8m0fnu)
        names = ("weight", "weight_scale", "weight_scale_2") if form == "nvfp4" else ("weight", "weight_scale_inv")
        self.tensors |= {f"{name}.{each}": part for each, part in zip(names, parts, strict=False)}

    def mlp(self, name, form, width=WIDTH):
        for part, shape in {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}.items():
            self.linear(f"{name}.{part}_proj", *shape, form)

    def run_mlp(self, name, x, limit=None, columns=slice(None)):
        gate, up = (x.double() @ self.exact[f"{name}.{part}_proj"][columns].T for part in ("gate", "up"))
        if limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return (torch.nn.functional.silu(gate) * up) @ self.exact[f"{name}.down_proj"][:, columns].T


def whole_v32(device, form):
    """Every linear layer and expert of the V3.2 model."""
    stored, layer = Checkpoint(device), "model.layers.0"
    shapes = {"q_b_proj": (8 * 192, 128), "kv_b_proj": (8 * 256, 512), "o_proj": (HIDDEN, 8 * 128)}
    shapes |= {"q_a_proj": (128, HIDDEN), "kv_a_proj_with_mqa": (576, HIDDEN)}
    shapes |= {"indexer.wq_b": (8 * 128, 128), "indexer.wk": (128, HIDDEN)}
    for name, shape in shapes.items():
        stored.linear(f"{layer}.self_attn.{name}", *shape, form)
    stored.linear(f"{layer}.self_attn.indexer.weights_proj", 8, HIDDEN, "bf16")
    for name in (*(f"experts.{expert}" for expert in range(EXPERTS)), "shared_experts"):
        stored.mlp(f"{layer}.mlp.{name}", form)
    return stored
