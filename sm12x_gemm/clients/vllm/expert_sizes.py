"""The sizes of a rank's experts: without the padding that vLLM adds, and where vLLM would refuse a rank's share."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...base.integers import ceil_div
from ..experts import HALVES
from ..seams import Seam
from ..shards import experts_side
from .expert_adapters import COMPRESSED_FP8, COMPRESSED_INTEGERS, GPT_OSS
from .model import LAYERS

EXPERTS = Seam(f"{LAYERS}.fused_moe.routed_experts:RoutedExperts")
RECORD_SHAPES = Seam("vllm.model_executor.model_loader.reload.layerwise:record_metadata_for_reloading", "model")
MXFP4_GROUP = 32


def widths(layer: Any) -> list[int]:
    """Each rank's share of an expert's width. gpt-oss's loader deals out whole groups, so its last ranks get fewer."""
    whole, ranks = layer.moe_config.intermediate_size, layer.moe_config.tp_size
    if not GPT_OSS.is_class_of(layer.quant_method):
        return [whole // ranks] * ranks
    most = ceil_div(whole, MXFP4_GROUP * ranks) * MXFP4_GROUP
    return [max(0, min(most, whole - rank * most)) for rank in range(ranks)]


def _own_sizes(layer: Any) -> tuple[int, int]:
    return layer.moe_config.hidden_dim_unpadded, widths(layer)[layer.moe_config.tp_rank]


def is_padded(layer: Any) -> bool:
    config = layer.moe_config
    return (config.hidden_dim, config.intermediate_size_per_partition) != _own_sizes(layer)


def drop_padding(layer: Any) -> None:
    """Has vLLM's method create the unloaded weights again, in the checkpoint's sizes."""
    config, (hidden, width), record = layer.moe_config, _own_sizes(layer), RECORD_SHAPES.find()
    for name in [name for name, _ in layer.named_parameters(recurse=False) if name.partition("_")[0] in HALVES]:
        delattr(layer, name)
    # Otherwise the allocator would cut the new weights from the old blocks, and could never give back the rest.
    torch.cuda.empty_cache()
    layer.hidden_size = config.hidden_dim = hidden
    layer.intermediate_size_per_partition = width
    config.intermediate_size_per_partition = config.intermediate_size_per_partition_unpadded = width
    layer.quant_method.create_weights(
        layer=layer,
        num_experts=config.num_local_experts,
        hidden_size=hidden,
        unpadded_hidden_size=hidden,
        intermediate_size_per_partition=width,
        params_dtype=layer.params_dtype,
        weight_loader=layer.weight_loader,
        global_num_experts=config.num_experts,
    )
    record(layer)  # a reload starts from these shapes


def refuse(layer: Any) -> NoReturn:
    """Stands in for the `process_weights_after_loading` of a method with finer scales, until its layer is taken."""
    raise ValueError(
        f"sm12x_gemm: each rank's {widths(layer)[0]} columns of {layer.layer_name} cut through a block of scales. vLLM "
        "has no kernel for that, and the start-up line says why the layer was not taken. Use fewer ranks, or "
        "--enable-expert-parallel."
    )


def _with_finer_scales(choose: Callable[..., Any], layer: Any, *arguments: Any, **options: Any) -> Any:
    """vLLM's loader repeats block scales by `weight_scale_refine`, but its methods for compressed-tensors never ask."""
    method, config = choose(layer, *arguments, **options), layer.moe_config
    share = config.intermediate_size_per_partition, config.tp_size
    if COMPRESSED_FP8.is_class_of(method) and method.block_quant:
        rows, depth = method.weight_block_size
        if rows == depth and (side := experts_side(depth, *share)) and config.hidden_dim % depth == 0:
            method.weight_block_size, method.weight_scale_refine = [side, side], (depth // side, depth // side)
            method.process_weights_after_loading = refuse
    elif COMPRESSED_INTEGERS.is_class_of(method) and (side := experts_side(method.group_size, *share)):
        method.strategy, method.weight_scale_refine = "block", (1, method.group_size // side)
        method.group_size, method.process_weights_after_loading = side, refuse
    return method


# To be hooked while a tested release builds a model.
FINER_SCALES = Seam(f"{EXPERTS.target}._get_quant_method", "self, prefix, quant_config, moe_config", _with_finer_scales)
