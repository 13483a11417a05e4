"""vLLM's routed experts on `moe`. vLLM still creates and loads the weights, routes, and adds up the ranks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...ops.moe.calls import moe
from .. import kernels, missing, seams
from ..adapters import adapter_for, adapter_of
from ..layers import BLOCK, expert_weights, has_whole_blocks
from ..parts import Part, Trial, first, named_backend
from ..report import Flag
from ..seams import Options, Seam
from . import quantisation
from .model import AFTER_READING, LAYERS, Model, variable
from .trials import experts as trial

EXPERTS = Seam(f"{LAYERS}.fused_moe.routed_experts:RoutedExperts")
APPLY = "self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input"


@dataclass(frozen=True, slots=True)
class Adapter:
    """How one of vLLM's methods holds a format."""

    method: Seam
    format: str
    endings: tuple[str, ...]  # after "w13_" and "w2_", the names of the parameters that make a weight of `moe`
    declares_tokens: Callable[[Any], bool]  # given the method
    options: Options | None = None  # of the method's `quant_config`


ADAPTERS = (
    Adapter(
        Seam(f"{LAYERS}.quantization.fp8:Fp8MoEMethod"),
        "fp8",
        ("weight", "weight_scale_inv"),
        lambda method: True,
        quantisation.FP8_OPTIONS,
    ),
    Adapter(
        Seam(f"{LAYERS}.quantization.modelopt:ModelOptNvFp4FusedMoE"),
        "nvfp4",
        ("weight", "weight_scale", "weight_scale_2"),
        lambda method: not method.use_a16,
        quantisation.NVFP4_OPTIONS,
    ),
    Adapter(
        Seam(f"{LAYERS}.quantization.mxfp4:Mxfp4MoEMethod"),
        "mxfp4",
        ("weight", "weight_scale"),
        lambda method: method.activation_key is not None,
    ),
    Adapter(
        Seam(f"{LAYERS}.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod"),
        "bf16",
        ("weight",),
        lambda method: False,
    ),
)
LAYER_OPTIONS = Options(
    EXPERTS,
    "layer_name params_dtype moe_config quant_config expert_map_manager ckpt_gate_proj_name ckpt_down_proj_name "
    "ckpt_up_proj_name is_fused_checkpoint_transposed renormalize use_grouped_topk num_expert_group topk_group "
    "custom_routing_function scoring_func routed_scaling_factor swiglu_limit swiglu_alpha swiglu_beta "
    "e_score_correction_bias apply_router_weight_on_input hash_indices_table",
)
CONFIG_OPTIONS = Options(
    Seam(f"{LAYERS}.fused_moe.config:FusedMoEConfig"),
    "num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts activation "
    "device routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded intermediate_pad "
    "intermediate_size_per_partition intermediate_size_per_partition_unpadded moe_backend max_num_tokens "
    "elastic_ep_max_dp_size has_hash_routing require_decomposed_backend shared_expert_prefix skip_final_all_reduce "
    "_defer_moe_finalize defer_moe_finalize_max_num_tokens swiglu_limit max_capture_size rocm_aiter_fmoe_enabled",
)
PARALLEL_OPTIONS = Options(
    Seam(f"{LAYERS}.fused_moe.config:FusedMoEParallelConfig"),
    "tp_size pcp_size dp_size ep_size tp_rank pcp_rank dp_rank ep_rank sp_size use_ep all2all_backend enable_eplb "
    "mori_ep_v2",
)


def _run(layer: Any, endings: tuple[str, ...], quantize_input: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    # The result is a new tensor, as the shared expert may still be reading x on another stream.
    return moe(
        x,
        *expert_weights(layer, endings),
        ids.contiguous(),
        weights.contiguous(),
        swiglu_limit=layer.swiglu_limit,
        expert_map=layer.expert_map,
        quantize_input=quantize_input,
    )


@cache
def _on_moe(stock: type, endings: tuple[str, ...], quantize_input: Any) -> type:
    """A subclass of vLLM's method. It builds no `moe_kernel`, so vLLM's runner reduces the result itself."""

    def apply(self: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        return _run(layer, endings, quantize_input, x, topk_ids, topk_weights)

    members = {
        "apply": apply,
        "process_weights_after_loading": lambda self, layer: None,
        # Having none also keeps DeepGEMM's warm-up away from the layer.
        "get_fused_moe_quant_config": lambda self, layer: None,
        **dict.fromkeys(("is_monolithic", "skip_forward_padding", "has_unpadded_output"), False),
    }
    # vLLM's weight loader tells the checkpoint's format by the name of this class.
    return type(stock.__name__, (stock,), members)


def _tokens(model: Model, layer: Any, adapter: Adapter) -> quantisation.Tokens:
    declares = adapter.declares_tokens(layer.quant_method)
    return quantisation.tokens_of(model, "moe", layer, layer.layer_name, adapter.format, declares)


def _why_other_maths(model: Model, layer: Any, adapter: Adapter) -> str | None:
    config, method, is_fp8 = layer.moe_config, layer.quant_method, adapter.format == "fp8"
    is_silu = layer.activation.value == "silu" and layer.swiglu_alpha is None and layer.swiglu_beta is None
    is_compressed = adapter.format == "nvfp4" and (method.quant_config.weight_scale_encoding or method.csf_scales)
    return first(
        {
            f"{type(layer).__name__} has not been tested": type(layer) is not EXPERTS.find(),
            "tokens move between ranks": config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel,
            "EPLB is on": config.moe_parallel_config.enable_eplb,
            "the activation is not a plain gated SiLU": not is_silu,
            "the experts have biases": config.has_bias,
            "the router's weights apply to the input": layer.apply_router_weight_on_input,
            "shared experts are among the routed ones": layer.expert_map_manager.num_fused_shared_experts,
            "the model adds up its experts itself": config.use_deferred_moe_finalize,
            "the model asks for an activation format": config.qat_activation_key is not None,
            "the scales are compressed": is_compressed,
            f"FP8 scales are not in blocks of {BLOCK} x {BLOCK}": is_fp8
            and not has_whole_blocks(method.weight_block_size),
            "VLLM_USE_DEEP_GEMM_E8M0 is 1": is_fp8 and model.requantise,
        }
    )


def _why_not(model: Model, layer: Any) -> str | None:
    if reason := model.why_unread or model.why_weights_stay:
        return reason
    if (adapter := adapter_for(layer.quant_method, ADAPTERS, model.is_tested)) is None:
        return f"{type(layer.quant_method).__name__} has not been tested"
    seams.require(
        adapter.method.member("apply", APPLY), adapter.method.member("process_weights_after_loading", "self, layer")
    )
    config, tokens = layer.moe_config, _tokens(model, layer, adapter)
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    unpadded = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    x = layer.w13_weight.new_empty((1, layer.hidden_size), dtype=torch.bfloat16)
    return (
        _why_other_maths(model, layer, adapter)
        or tokens.why_not_ours
        # A backend may pad the experts, so the flag comes first.
        or named_backend({"--moe-backend": model.config.kernel_config.moe_backend})
        or first(
            {
                Flag("VLLM_MOE_USE_DEEP_GEMM is 0"): not variable("VLLM_MOE_USE_DEEP_GEMM"),
                "vLLM pads the experts": sizes != unpadded or config.tp_shard_with_padding,
            }
        )
        or kernels.load_experts(partial(_run, layer, adapter.endings, tokens.quantize_input), x, layer.top_k)
    )


def _move(adapter: Adapter, quantize_input: Any, layer: Any) -> None:
    layer.quant_method.__class__ = _on_moe(layer.quant_method.__class__, adapter.endings, quantize_input)


def _take(model: Model, layer: Any) -> None:
    adapter = adapter_of(layer.quant_method, ADAPTERS)
    _move(adapter, _tokens(model, layer, adapter).quantize_input, layer)


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    if not model.reads_a_checkpoint:
        return ()
    places = range(len(layer.w13_weight)) if layer.expert_map is None else layer.expert_map.tolist()
    ids = [number for _, number in sorted((place, number) for number, place in enumerate(places) if place >= 0)]
    projections = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    return missing.of_experts(name, layer, adapter_of(layer.quant_method, ADAPTERS).endings, ids, projections)


def _trial(model: Model, layer: Any) -> Trial:
    adapter = adapter_of(layer.quant_method, ADAPTERS)
    model.require_known_settings("moe|expert")
    LAYER_OPTIONS.require_known(layer)
    CONFIG_OPTIONS.require_known(layer.moe_config)
    PARALLEL_OPTIONS.require_known(layer.moe_config.moe_parallel_config)
    if adapter.options:
        adapter.options.require_known(layer.quant_method.quant_config)
    known = [f"{half}_{ending}" for half in ("w13", "w2") for ending in (*adapter.endings, "input_scale")]
    quantisation.require_known_tensors(layer, known, starting=("w13_", "w2_"))
    quantize_input = _tokens(model, layer, adapter).quantize_input
    run = partial(trial.run, model, layer, adapter.format, quantize_input, partial(_move, adapter, quantize_input))
    return Trial(adapter.method, run, (adapter.declares_tokens(layer.quant_method), quantize_input))


def _layers(model: Model) -> dict[str, Any]:
    return {layer.layer_name or name: layer for name, layer in model.layers_of(EXPERTS).items()}


PART = Part("moe", _layers, _why_not, _take, (AFTER_READING,), _tensors, _trial)
