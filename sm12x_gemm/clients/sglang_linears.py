"""SGLang's linear layers on `linear`. SGLang keeps its weight loaders and its collectives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.formats import FEW_TOKENS
from ..ops.linear.calls import linear
from . import alias
from . import sglang_seams as seams
from .parts import load_kernels, why_unwanted

BLOCK = 128
UNQUANTISED = "UnquantizedLinearMethod"


def part_of(layer: Any) -> str | None:
    """None for all but linear layers. Qwen keeps a convolution's weight in one, and never calls it."""
    if not isinstance(layer, seams.module("layers.linear").LinearBase):
        return None
    if type(layer.quant_method).__name__ != UNQUANTISED:
        return "linear"
    return "bf16_linear" if layer.weight.dim() == 2 else None


def _one_row(model: seams.Model, k: int) -> Tensor:
    return torch.empty((1, k), dtype=model.config.dtype, device=model.device)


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
    return linear(input, weight, weight_scale, bias, quantize_input="prefill")


def _take_fp8(model: seams.Model, layer: Any) -> str | None:
    method = layer.quant_method
    if reason := why_unwanted("linear", seams.typed("fp8_gemm_runner_backend")):
        return reason
    if list(method.weight_block_size or ()) != [BLOCK, BLOCK]:
        return f"FP8 weights must have blocks of {BLOCK} x {BLOCK}"
    if method.use_marlin:
        return "SGLANG_FORCE_FP8_MARLIN is set"
    if getattr(layer, "keep_plain_weight_layout", False):
        return "the model multiplies by the weight itself"
    seams.require_parameters(method.apply, "layer, x, bias")
    ours = partial(_block_fp8, method.w8a8_block_fp8_linear)
    x = _one_row(model, layer.weight.shape[1])
    if reason := load_kernels(lambda: ours(x, layer.weight, [BLOCK, BLOCK], layer.weight_scale_inv, bias=layer.bias)):
        return reason
    # SGLang requantises weights, and quantises tokens ahead, only for functions that it knows.
    method.w8a8_block_fp8_linear = ours
    return None


def _nvfp4(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, layer.weight, layer.weight_scale, bias, global_scale=layer.row_scales)


def _spread_global_scales(layer: Any) -> None:
    """Each part of a fused weight has its own. The buffer is written in place, since CUDA graphs hold its address."""
    scales = layer.weight_scale_2.data
    # A weight that is fused in the checkpoint loads only one.
    scales = torch.where(scales == 0, scales.max(), scales)
    for rows, scale in zip(layer.row_scales.split(layer.logical_widths), scales, strict=True):
        rows.copy_(scale)


def _take_nvfp4(model: seams.Model, layer: Any) -> str | None:
    method = layer.quant_method
    if reason := why_unwanted("linear", seams.typed("fp4_gemm_runner_backend")):
        return reason
    if type(method).__name__ == "ModelOptFp4LinearMethod":
        if not seams.module("layers.quantization.fp4_utils").get_fp4_gemm_runner_backend().is_marlin():
            return "SGLang multiplies FP4 by FP4 here, which `linear` does not"
        if method.quant_config.is_awq:
            return "not tested with NVFP4 AWQ"
    seams.require_parameters(method.apply, "layer, x, bias")
    seams.require_parameters(method.process_weights_after_loading, "layer")
    if layer.weight_scale_2.shape != (len(layer.logical_widths),):
        raise seams.ChangedSeamError("weight_scale_2 does not have one element for each part of the weight")
    x = _one_row(model, 2 * layer.weight.shape[1])
    row_scales = x.new_zeros(len(layer.weight), dtype=torch.float32)
    if reason := load_kernels(lambda: linear(x, layer.weight, layer.weight_scale, layer.bias, global_scale=row_scales)):
        return reason
    layer.register_buffer("row_scales", row_scales, persistent=False)
    layer.weight_scale_2.data.zero_()
    method.apply, method.process_weights_after_loading = _nvfp4, _spread_global_scales
    return None


def _bf16(theirs: Callable[..., Tensor], layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """Beyond a few rows cuBLAS is as fast."""
    if x.dtype == layer.weight.dtype == torch.bfloat16 and x.shape[:-1].numel() <= FEW_TOKENS:
        return linear(x, layer.weight, None, bias)
    return theirs(layer, x, bias)


def _take_bf16(model: seams.Model, layer: Any) -> str | None:
    method = layer.quant_method
    if reason := why_unwanted("bf16_linear", seams.typed("bf16_gemm_backend")):
        return reason
    if model.card.is_sm12x and not alias.user_asked_for_takeover():
        return "SGLang has an SM12x kernel for it, which SM12X_GEMM_TAKEOVER=1 replaces"
    if layer.weight.dtype != torch.bfloat16:
        return f"the weight is {layer.weight.dtype}"
    seams.require_parameters(method.apply, "layer, x, bias")
    if reason := load_kernels(lambda: linear(_one_row(model, layer.weight.shape[1]), layer.weight, None, layer.bias)):
        return reason
    method.apply = partial(_bf16, method.apply)
    return None


_BY_METHOD = {
    "Fp8LinearMethod": _take_fp8,
    "ModelOptFp4LinearMethod": _take_nvfp4,
    "ModelOptNvFp4A16LinearMethod": _take_nvfp4,
    UNQUANTISED: _take_bf16,
}


def take(model: seams.Model, layer: Any) -> str | None:
    name = type(layer.quant_method).__name__
    return _BY_METHOD[name](model, layer) if name in _BY_METHOD else f"not tested with {name}"
