"""vLLM's routed experts on `moe`. vLLM still creates and loads the weights, routes, and adds up the ranks."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...ops.moe.calls import moe
from ...weights.layouts import Layout
from ...weights.schemes import Scheme
from .. import experts, kernels, missing, seams
from ..adapters import adapter_for, adapter_of
from ..experts import HALVES
from ..parts import Part, Trial, first, named_backend
from ..report import Flag
from ..rows import accepted_layout
from ..seams import Options, Seam
from . import expert_sizes, quantisation
from .expert_adapters import ADAPTERS, GPT_OSS, METHODS, UNQUANTISED, Adapter
from .expert_sizes import EXPERTS
from .model import AFTER_READING, LAYERS, LOAD_PROGRESS, REPLACE_PARAMETER, Model, variable
from .trials import experts as trial
from .trials import throwaway

GPT_OSS_EXPERTS = Seam("vllm.model_executor.models.gpt_oss:GptOssRoutedExperts")
# `moe` gives NVFP4 tokens a scale for each row too, where it quantises them.
NVFP4_BY_TOKEN = Seam(f"{METHODS}.utils.quant_utils:kNvfp4DynamicToken")
APPLY = "self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input"
# By vLLM's names. Its "relu2" has a gate.
ACTIVATIONS = {"relu2_no_mul": "relu2"} | {
    name: name for name in ("silu", "gelu", "gelu_tanh", "swigluoai", "swigluoai_uninterleave")
}
# After "w13_" and "w2_", the parameters that concern quantised tokens or repeat what the layout tells.
UNUSED = ("input_scale", "input_global_scale", "weight_shape", "qzeros")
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
    "_defer_moe_finalize defer_moe_finalize_max_num_tokens swiglu_limit max_capture_size rocm_aiter_fmoe_enabled "
    "has_bias swiglu_alpha swiglu_beta qat_activation_key",
)
PARALLEL_OPTIONS = Options(
    Seam(f"{LAYERS}.fused_moe.config:FusedMoEParallelConfig"),
    "tp_size pcp_size dp_size ep_size tp_rank pcp_rank dp_rank ep_rank sp_size use_ep all2all_backend enable_eplb "
    "mori_ep_v2",
)


class _Taken(NamedTuple):
    """What the method of a taken layer holds as `on_moe`."""

    adapter: Adapter
    layout: Layout
    quantize_input: Any


def _is_online(layer: Any) -> bool:
    """Whether vLLM holds no weights until it has quantised those of the checkpoint."""
    return bool(getattr(layer.quant_method, "uses_meta_device", False))


def _options(layer: Any, quantize_input: Any) -> dict[str, Any]:
    """All of `moe`'s arguments that a layer fixes, but for the weights. GPTQ has biases whether or not it loads any."""
    biases = {
        name: getattr(layer, name) if layer.moe_config.has_bias or name in layer._loaded_expert_biases else None
        for name in ("w13_bias", "w2_bias")
    }
    return biases | {
        "activation": ACTIVATIONS[layer.activation.value],
        "swiglu_limit": layer.swiglu_limit,
        "expert_map": layer.expert_map,
        "quantize_input": quantize_input,
    }


def moe_arguments(layer: Any) -> dict[str, Any] | None:
    """The arguments of `moe`, but for the tokens and their routing, for a RoutedExperts. None if it is not taken.

    Ask at each call, because a reload may replace the tensors.
    """
    taken = getattr(layer.quant_method, "on_moe", None)
    return taken and experts.loaded_weights(layer, taken.layout) | _options(layer, taken.quantize_input)


def _adapter(layer: Any) -> Adapter | None:
    taken = getattr(layer.quant_method, "on_moe", None)
    return taken.adapter if taken else adapter_for(layer.quant_method, ADAPTERS)


def format_name(layer: Any) -> str:
    """What a user is told of a layer's weights, whether or not it is taken."""
    method, adapter = layer.quant_method, _adapter(layer)
    layout = adapter and adapter.layout(method, layer)
    return layout.name if isinstance(layout, Layout) else type(method).__name__


def scheme_after_loading(layer: Any) -> Scheme | None:
    """What vLLM will make of an unloaded layer that it quantises as it loads, whether or not it is taken."""
    adapter = _adapter(layer)
    return adapter.scheme if adapter and _is_online(layer) else None


def _run(arguments: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    # The result is a new tensor, as the shared expert may still be reading x on another stream.
    return moe(x, topk_ids=ids.contiguous(), topk_weights=weights.contiguous(), **arguments)


def _keep(layer: Any, tensors: dict[str, Tensor]) -> None:
    """As parameters, so that both of vLLM's ways to reload write to the addresses that CUDA graphs hold."""
    for name, tensor in tensors.items():
        REPLACE_PARAMETER.find()(layer, name, tensor)


@cache
def _on_moe(stock: type, taken: _Taken) -> type:
    """A subclass of vLLM's method. It builds no `moe_kernel`, so vLLM's runner reduces the result itself."""

    def apply(self: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Tensor:
        return _run(moe_arguments(layer), x, topk_ids, topk_weights)

    def finish_loading(self: Any, layer: Any) -> None:
        _keep(layer, experts.finish_loading(layer, taken.layout))

    def keep_quantised(self: Any, layer: Any, *tensors: Tensor, **unused: Any) -> None:
        names = [f"{half}_{name}" for name in taken.layout.names for half in HALVES]
        _keep(layer, dict(zip(names, tensors, strict=False)))

    members: dict[str, Any] = {
        "on_moe": taken,
        "apply": apply,
        # Having none also keeps DeepGEMM's warm-up away from the layer.
        "get_fused_moe_quant_config": lambda self, layer: None,
        **dict.fromkeys(("is_monolithic", "skip_forward_padding", "has_unpadded_output"), False),
    }
    # A method that quantises as it loads does so as always, and only then hands the results to its kernel.
    is_online = getattr(stock, "uses_meta_device", False)
    members |= {"_setup_kernel": keep_quantised} if is_online else {"process_weights_after_loading": finish_loading}
    # vLLM's weight loader tells the checkpoint's format by the name of this class.
    return type(stock.__name__, (stock,), members)


def _layout(layer: Any, adapter: Adapter) -> Layout:
    return accepted_layout(adapter, layer.quant_method, layer)


def _tokens(model: Model, layer: Any, adapter: Adapter) -> quantisation.Tokens:
    declares, layout = adapter.declares_tokens(layer.quant_method), _layout(layer, adapter)
    form = layout.format if layout.scales else "bf16"
    return quantisation.tokens_of(model, "moe", layer, layer.layer_name, form, declares)


def _why_other_activation(layer: Any) -> str | None:
    name, limit, alpha, beta = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if name not in ACTIVATIONS:
        return f"the activation is {name}"
    if name == "swigluoai":  # most of vLLM's kernels have its constants built in
        is_ours = limit in (None, 7.0) and alpha in (None, 1.702) and beta in (None, 1.0)
    elif name == "swigluoai_uninterleave":
        is_ours = limit is not None and (alpha, beta) == (1.702, 1.0)
    else:
        is_ours = (limit is None or name == "silu") and alpha is None and beta is None
    return None if is_ours else f"{name} has a limit of {limit}, an alpha of {alpha} and a beta of {beta}"


def _why_other_maths(model: Model, layer: Any, adapter: Adapter) -> str | None:
    config, method, layout = layer.moe_config, layer.quant_method, _layout(layer, adapter)
    is_known = type(layer) is EXPERTS.find() or (
        GPT_OSS_EXPERTS.is_class_of(layer) and adapter.method in (GPT_OSS, UNQUANTISED)
    )
    wrappers = {vars(method).get(name) for name in ("apply", "process_weights_after_loading")}
    has_blocks = layout.format == "fp8" and getattr(method, "block_quant", False)
    return first(
        {
            f"{type(layer).__name__} with {type(method).__name__} has not been tested": not is_known,
            "vLLM has wrapped the method": wrappers - {None, expert_sizes.refuse},
            "tokens move between ranks": config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel,
            "EPLB is on": config.moe_parallel_config.enable_eplb,
            "vLLM holds no biases in this format": config.has_bias and not hasattr(layer, "w13_bias"),
            "the router's weights apply to the input": layer.apply_router_weight_on_input,
            "shared experts are among the routed ones": layer.expert_map_manager.num_fused_shared_experts,
            "the model adds up its experts itself": config.use_deferred_moe_finalize,
            "the model asks for an activation format": config.qat_activation_key is not None
            and config.qat_activation_key != NVFP4_BY_TOKEN.find(),
            "VLLM_USE_DEEP_GEMM_E8M0 is 1": has_blocks and model.requantise,
        }
    )


def _why_padding_stays(layer: Any, adapter: Adapter) -> str | None:
    config = layer.moe_config
    by_the_model = config.intermediate_size_per_partition_unpadded != config.intermediate_size // config.tp_size
    is_needed = config.tp_shard_with_padding or (expert_sizes.is_padded(layer) and not adapter.scheme)
    return "vLLM pads the experts" if by_the_model or is_needed else None


def _described(model: Model, layer: Any, adapter: Adapter, quantize_input: Any) -> list[dict[str, Any]]:
    """For every rank's width, so that all ranks decide alike and one rank's kernels are enough to prewarm."""
    config, options = layer.moe_config, _options(layer, quantize_input)
    count, hidden = config.num_local_experts, config.hidden_dim_unpadded
    on_meta = partial(torch.empty, dtype=model.dtype, device="meta")

    def arguments_for(width: int) -> dict[str, Any]:
        if not adapter.scheme:
            return experts.unloaded_weights(layer, _layout(layer, adapter)) | options
        shapes = {"w13": (count, config.w13_num_shards * width, hidden), "w2": (count, hidden, width)}
        biases = {f"{half}_bias": on_meta(shape[:2]) for half, shape in shapes.items() if config.has_bias}
        return {half: adapter.scheme.on_meta(shape) for half, shape in shapes.items()} | options | biases

    every = map(arguments_for, dict.fromkeys(expert_sizes.widths(layer)))
    return [tree_map_only(Tensor, lambda each: each.to("meta"), arguments) for arguments in every]


def described_arguments(model: Model, layer: Any) -> list[dict[str, Any]]:
    """`moe_arguments` of a taken layer on each rank, on the meta device: for surveys before it is loaded."""
    taken = layer.quant_method.on_moe
    return _described(model, layer, taken.adapter, taken.quantize_input)


def _load_kernels(model: Model, layer: Any, adapter: Adapter, quantize_input: Any) -> str | None:
    def run(*inputs: Tensor) -> None:
        for arguments in _described(model, layer, adapter, quantize_input):
            _run(arguments, *inputs)

    x = torch.empty((1, layer.moe_config.hidden_dim_unpadded), dtype=model.dtype, device="meta")
    return kernels.load_experts(run, x, layer.top_k)


def _why_not(model: Model, layer: Any) -> str | None:
    if reason := model.why_unread or model.why_weights_stay:
        return reason
    if (adapter := adapter_for(layer.quant_method, ADAPTERS, model.is_tested)) is None:
        return f"{type(layer.quant_method).__name__} has not been tested"
    if isinstance(layout := adapter.layout(layer.quant_method, layer), str):
        return layout
    seams.require(
        adapter.method.member("apply", APPLY), adapter.method.member("process_weights_after_loading", "self, layer")
    )
    tokens = _tokens(model, layer, adapter)
    return (
        _why_other_maths(model, layer, adapter)
        or _why_other_activation(layer)
        or tokens.why_not_ours
        # A backend may pad the experts, so the flag comes first.
        or named_backend({"--moe-backend": model.config.kernel_config.moe_backend})
        or first({Flag("VLLM_MOE_USE_DEEP_GEMM is 0"): not variable("VLLM_MOE_USE_DEEP_GEMM")})
        or _why_padding_stays(layer, adapter)
        or _load_kernels(model, layer, adapter, tokens.quantize_input)
    )


def _move(adapter: Adapter, quantize_input: Any, layer: Any) -> None:
    method, layout = layer.quant_method, _layout(layer, adapter)
    if expert_sizes.is_padded(layer):
        expert_sizes.drop_padding(layer)
    vars(method).pop("process_weights_after_loading", None)
    # Some models look at the kernel that vLLM has chosen, and then use it in ways of their own.
    method.experts_cls = None
    method.__class__ = _on_moe(method.__class__, _Taken(adapter, layout, quantize_input))


def _expected(name: str, layer: Any, layout: Layout) -> Iterable[missing.Expected]:
    config = layer.moe_config
    places = range(config.num_local_experts) if layer.expert_map is None else layer.expert_map.tolist()
    ids = [number for _, number in sorted((place, number) for number, place in enumerate(places) if place >= 0)]
    projections = list(filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)))
    if GPT_OSS_EXPERTS.is_class_of(layer):
        projections = ["gate_up_proj", "down_proj"]
    return experts.expected_tensors(name, layer, layout, ids, projections, ["bias"] * config.has_bias)


def _quantise_if_whole(quantise: Callable[[Any], None], layer: Any) -> None:
    """Weights that vLLM quantises have no place to mark. It counts what it has read of them, and leaves zeros."""
    del layer.quant_method.process_weights_after_loading  # a reload may bring only some tensors
    state = LOAD_PROGRESS.find()(layer)
    if state.can_load() and state.load_numel < state.load_numel_total:
        for each in _expected(layer.layer_name, layer, Layout("float", "bf16")):
            is_absent = ~getattr(layer, each.parameter).data.view(each.rows, -1).any(1)
            if names := [each.name(place) for place in is_absent.nonzero()[:, 0].tolist()]:
                raise missing.lacking("moe", names)
    quantise(layer)


def _take(model: Model, layer: Any) -> None:
    method = layer.quant_method
    adapter = adapter_of(method, ADAPTERS)
    _move(adapter, _tokens(model, layer, adapter).quantize_input, layer)
    # vLLM itself checks the weights that it dequantises first.
    if _is_online(layer) and model.reads_a_checkpoint and method.requantization_source is None:
        method.process_weights_after_loading = partial(_quantise_if_whole, method.process_weights_after_loading)


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    if not model.reads_a_checkpoint or _is_online(layer):
        return ()
    return _expected(name, layer, _layout(layer, adapter_of(layer.quant_method, ADAPTERS)))


def _trial(model: Model, layer: Any) -> Trial:
    method, config = layer.quant_method, layer.moe_config
    adapter = adapter_of(method, ADAPTERS)
    layout, quantize_input = _layout(layer, adapter), _tokens(model, layer, adapter).quantize_input
    model.require_known_settings("moe|expert")
    LAYER_OPTIONS.require_known(layer)
    CONFIG_OPTIONS.require_known(config)
    PARALLEL_OPTIONS.require_known(config.moe_parallel_config)
    if adapter.options:
        adapter.options.require_known(method.quant_config)
    known = [f"{half}_{ending}" for half in HALVES for ending in (*layout.names, "bias", *UNUSED)]
    quantisation.require_known_tensors(layer, known, starting=("w13_", "w2_"))
    activation, take = ACTIVATIONS[layer.activation.value], partial(_move, adapter, quantize_input)
    run = partial(trial.run, model, layer, adapter, activation, quantize_input, take)
    variant = layout, adapter.declares_tokens(method), quantize_input, activation, config.has_bias
    return Trial(adapter.method, run, variant, partial(_load_trial_kernels, model, layer))


def _load_trial_kernels(model: Model, layer: Any) -> str | None:
    """Loads the kernels that an untested release would need for this layer's trial, or says why it cannot."""
    with throwaway.configuration(model):
        tiny = trial.build(layer).routed_experts
        adapter = adapter_of(tiny.quant_method, ADAPTERS)
        return _load_kernels(model, tiny, adapter, _tokens(model, tiny, adapter).quantize_input)


def _layers(model: Model) -> dict[str, Any]:
    return {layer.layer_name or name: layer for name, layer in model.layers_of(EXPERTS).items()}


PART = Part("moe", _layers, _why_not, _take, (AFTER_READING, REPLACE_PARAMETER), _tensors, _trial)
