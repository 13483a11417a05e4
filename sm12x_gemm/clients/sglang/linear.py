"""SGLang's quantised linear layers on `linear`. SGLang keeps its weight loaders and its collectives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.linear.calls import linear
from ...weights.crossing import quantize_input_for
from .. import kernels, missing, seams
from ..adapters import adapter_for, adapter_of
from ..layers import BLOCK, row_scales, why_other_blocks
from ..parts import Part, first
from ..seams import ChangedSeamError, Seam
from .hooks import hook
from .model import SRT, Model, module, typed_backend

LINEAR = Seam(f"{SRT}.layers.linear:LinearBase")
UNQUANTISED = Seam(f"{SRT}.layers.quantization.unquant:UnquantizedLinearMethod")
MODELOPT = f"{SRT}.layers.quantization.modelopt_quant"
APPLY = "self, layer, x, bias"
# DeepSeek's and GLM's first projection. SGLang builds it as one part, and its loader joins the checkpoint's two.
JOINED = "fused_qkv_a_proj_with_mqa"


def _block_fp8(
    theirs: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    block_size: list[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if input_scale is not None:
        return theirs(input, weight, block_size, weight_scale, input_scale=input_scale, bias=bias)
    return linear(input, weight, weight_scale, bias, quantize_input=quantize_input_for(declares_tokens=True))


def _why_not_fp8(model: Model, layer: Any) -> str | None:
    method, x = layer.quant_method, model.one_row(layer.weight.shape[1])
    ours = partial(_block_fp8, method.w8a8_block_fp8_linear, x, layer.weight, [BLOCK, BLOCK])
    return (
        why_other_blocks(method.weight_block_size, layer.logical_widths)
        or first(
            {
                "SGLANG_FORCE_FP8_MARLIN is set": method.use_marlin,
                "the model multiplies by the weight itself": getattr(layer, "keep_plain_weight_layout", False),
            }
        )
        or typed_backend("fp8_gemm_runner_backend")
        or kernels.load_call(lambda: ours(layer.weight_scale_inv, bias=layer.bias))
    )


def _take_fp8(model: Model, layer: Any) -> None:
    # SGLang requantises weights, and quantises tokens ahead, only for functions that it knows.
    method = layer.quant_method
    seams.replace(method, w8a8_block_fp8_linear=partial(_block_fp8, method.w8a8_block_fp8_linear))


def _nvfp4(declares_tokens: bool, scales: Tensor, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    quantize_input = quantize_input_for(declares_tokens)
    return linear(x, layer.weight, layer.weight_scale, bias, global_scale=scales, quantize_input=quantize_input)


def _why_not_nvfp4(declares_tokens: bool, model: Model, layer: Any) -> str | None:
    flag = typed_backend("fp4_gemm_runner_backend")
    if declares_tokens and not module("layers.quantization.fp4_utils").get_fp4_gemm_runner_backend().is_marlin():
        return "SGLang multiplies FP4 by FP4 here, which `linear` does not"
    if declares_tokens and layer.quant_method.quant_config.is_awq:
        return "not tested with NVFP4 AWQ"
    if layer.weight_scale_2.shape != (len(layer.logical_widths),):
        raise ChangedSeamError("weight_scale_2 does not have one element for each part of the weight")
    x = model.one_row(2 * layer.weight.shape[1])
    scales = x.new_empty(len(layer.weight), dtype=torch.float32)
    return flag or kernels.load_call(lambda: _nvfp4(declares_tokens, scales, layer, x, layer.bias))


def _join_both_scalars(join: Callable[..., Tensor], name: str, *, q_a: Tensor, kv_a: Tensor, **options: Any) -> Tensor:
    """Of two scalars SGLang keeps the first. The other now rides along, for a layer that has a place for it."""
    joined = join(name, q_a=q_a, kv_a=kv_a, **options)
    if name.endswith(".weight_scale_2"):
        joined = joined.clone()
        vars(joined)["each_part"] = torch.stack([q_a.reshape(()), kv_a.reshape(())])
    return joined


JOIN = Seam(
    f"{SRT}.models.deepseek_common.utils:fuse_qkv_a_proj_tensors", "name, q_a, kv_a, quant_config", _join_both_scalars
)


def _give_each_joined_part_a_scale(model: Model, layer: Any) -> list[int]:
    """Returns the widths of the two parts."""
    hook(JOIN)
    scales = torch.nn.Parameter(layer.weight_scale_2.data.repeat(2), requires_grad=False)
    vars(scales)["weight_loader"] = lambda own, loaded: own.data.copy_(getattr(loaded, "each_part", loaded))
    layer.weight_scale_2, queries = scales, model.config.hf_text_config.q_lora_rank
    return [queries, len(layer.weight) - queries]


def _take_nvfp4(declares_tokens: bool, model: Model, layer: Any) -> None:
    is_joined = any(each is layer for name, each in model.modules.items() if name.endswith(JOINED))
    widths = _give_each_joined_part_a_scale(model, layer) if is_joined else layer.logical_widths
    layer.register_buffer("row_scales", layer.weight_scale_2.new_zeros(len(layer.weight)), persistent=False)
    seams.replace(
        layer.quant_method,
        apply=lambda layer, x, bias=None: _nvfp4(declares_tokens, layer.row_scales, layer, x, bias),
        # The buffer is written in place, since CUDA graphs hold its address.
        process_weights_after_loading=lambda layer: layer.row_scales.copy_(
            row_scales(layer.weight_scale_2.data, widths)
        ),
    )


@dataclass(frozen=True, slots=True)
class Adapter:
    """How one of SGLang's methods holds a format."""

    method: Seam
    parameters: tuple[str, ...]  # those that `linear` reads from the checkpoint
    why_not: Callable[[Model, Any], str | None]
    take: Callable[[Model, Any], None]


def _for_nvfp4(method: str, declares_tokens: bool) -> Adapter:
    steps = partial(_why_not_nvfp4, declares_tokens), partial(_take_nvfp4, declares_tokens)
    return Adapter(Seam(f"{MODELOPT}:{method}"), ("weight", "weight_scale", "weight_scale_2"), *steps)


ADAPTERS = (
    Adapter(
        Seam(f"{SRT}.layers.quantization.fp8:Fp8LinearMethod"), ("weight", "weight_scale_inv"), _why_not_fp8, _take_fp8
    ),
    _for_nvfp4("ModelOptFp4LinearMethod", declares_tokens=True),
    _for_nvfp4("ModelOptNvFp4A16LinearMethod", declares_tokens=False),
)


def linear_layers(model: Model) -> dict[str, Any]:
    kind = LINEAR.find()
    return {name: layer for name, layer in model.modules.items() if isinstance(layer, kind)}


def expected_tensors(model: Model, name: str, layer: Any, parameters: Iterable[str]) -> Iterable[missing.Expected]:
    """A bias is not among them, since SGLang's parallel layers start with one of zeros."""
    widths = getattr(layer, "output_partition_sizes", [len(layer.weight)])
    return missing.of_linear(model.root, name, layer, parameters, widths) if model.must_load_every_layer else ()


def _layers(model: Model) -> dict[str, Any]:
    return {name: each for name, each in linear_layers(model).items() if not UNQUANTISED.is_class_of(each.quant_method)}


def _why_not(model: Model, layer: Any) -> str | None:
    if reason := model.why_unread:
        return reason
    if (adapter := adapter_for(layer.quant_method, ADAPTERS)) is None:
        return f"not tested with {type(layer.quant_method).__name__}"
    seams.require(
        adapter.method.member("apply", APPLY), adapter.method.member("process_weights_after_loading", "self, layer")
    )
    return adapter.why_not(model, layer)


def _take(model: Model, layer: Any) -> None:
    adapter_of(layer.quant_method, ADAPTERS).take(model, layer)


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    return expected_tensors(model, name, layer, adapter_of(layer.quant_method, ADAPTERS).parameters)


PART = Part("linear", _layers, _why_not, _take, tensors=_tensors)
