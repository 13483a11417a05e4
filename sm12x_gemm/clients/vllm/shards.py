"""Lets a block-FP8 linear layer be split inside its blocks, which vLLM refuses.

Such a layer is built with smaller blocks, and each of the checkpoint's scales is repeated as it loads. The weight's
values stay exact, and the layer is also right on vLLM's own kernel for those blocks.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...base.environment import environment
from ...base.integers import ceil_div
from ..layers import BLOCK, has_whole_blocks
from ..seams import Seam
from .linear_adapters import QUANTISATION

SIDES = BLOCK, 64, 32
_SCHEMES = f"{QUANTISATION}.compressed_tensors.schemes.compressed_tensors"
_PARAMETERS = "self, layer, input_size_per_partition, output_partition_sizes, input_size, output_size, params_dtype"
_METHODS = {
    f"{QUANTISATION}.fp8:Fp8LinearMethod": "extra_weight_attrs",
    f"{_SCHEMES}_w8a8_fp8:CompressedTensorsW8A8Fp8": "weight_loader, kwargs",
    f"{_SCHEMES}_w8a16_fp8:CompressedTensorsW8A16Fp8": "weight_loader, kwargs",
}


def _side(sizes: dict[str, Any]) -> int:
    """That of the largest block in which no rank's share and no part starts, or the checkpoint's if there is none."""
    widths, k = sizes["output_partition_sizes"], sizes["input_size_per_partition"]
    cuts = [*(widths if sum(widths) < sizes["output_size"] else widths[:-1]), *[k] * (k < sizes["input_size"])]
    return next((side for side in SIDES if not any(each % side for each in cuts)), BLOCK)


def _in_blocks_of(key: Any, side: int) -> Any:
    """One of vLLM's descriptions of a quantised tensor."""
    shape = key.scale.group_shape
    finer = type(shape)(*(side if each == BLOCK else each for each in shape))
    return replace(key, scale=replace(key.scale, group_shape=finer))


def _create_weights(create: Callable[..., None], method: Any, *arguments: Any, **options: Any) -> None:
    sizes = inspect.signature(create).bind(method, *arguments, **options).arguments
    if not has_whole_blocks(getattr(method, "weight_block_size", None)) or (side := _side(sizes)) == BLOCK:
        return create(method, *arguments, **options)
    load, times, columns = options["weight_loader"], BLOCK // side, ceil_div(sizes["input_size"], side)

    def load_finer(param: Any, loaded_weight: Tensor, *part: Any, **named: Any) -> Any:
        if type(param).__name__ == "BlockQuantScaleParameter":
            loaded_weight = loaded_weight.repeat_interleave(times, 0).repeat_interleave(times, 1)[:, :columns]
            loaded_weight = loaded_weight[: ceil_div(sizes["output_size"], side)]
        return load(param, loaded_weight, *part, **named)

    method.weight_block_size = [side, side]
    for name in ("weight_quant_key", "activation_quant_key"):
        setattr(method, name, _in_blocks_of(getattr(method, name), side))
    return create(method, *arguments, **options | {"weight_loader": load_finer})


def hooks(quant_config: object) -> list[Seam]:
    """For the time in which vLLM builds a model. The schemes of compressed-tensors are slow to import."""
    is_compressed = type(quant_config).__name__ == "CompressedTensorsConfig"
    wanted = [
        Seam(f"{method}.create_weights", f"{_PARAMETERS}, {more}", _create_weights)
        for method, more in _METHODS.items()
        if quant_config is not None and (is_compressed or _SCHEMES not in method)
    ]
    return [] if "linear" in environment().disable else list(filter(Seam.exists, wanted))
