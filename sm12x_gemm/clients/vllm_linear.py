"""vLLM's linear layers on `linear`: FP8 in blocks, weight-only NVFP4, and bf16 with few rows."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.environment import environment
from ..base.formats import FEW_TOKENS
from ..ops.linear.calls import linear
from . import parts, vllm_hooks
from .vllm_settings import first

LINEAR = "vllm.model_executor.layers.linear"
# vLLM's other NVFP4 kernels multiply in FP4, at a rate that 16-bit tokens cannot reach in a prefill.
WEIGHT_ONLY_KERNELS = ("MarlinNvFp4LinearKernel", "HummingNvFp4LinearKernel")


class Kernel:
    """Takes the place of the kernel object that one of vLLM's linear methods has chosen."""

    def input_quant_key(self) -> None:
        """No layer before this one is to quantise for it."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weights stay as they were loaded."""


class Fp8Kernel(Kernel):
    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, layer.weight_scale_inv, bias, quantize_input="prefill")


class Nvfp4Kernel(Kernel):
    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, layer.weight_scale, bias, global_scale=layer.weight_global_scale)


def _by_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Beyond a few rows cuBLAS is as fast, so those get the call that vLLM would have made."""
    if x.shape[:-1].numel() <= FEW_TOKENS:
        return linear(x, weight, None, bias)
    return torch.nn.functional.linear(x, weight, bias)


# vLLM runs one compiled graph for every number of rows, so the graph must not see the choice.
_by_rows_operator = torch.library.custom_op("sm12x_gemm::vllm_bf16_linear", _by_rows, mutates_args=())
_by_rows_operator.register_fake(lambda x, weight, bias: x.new_empty((*x.shape[:-1], len(weight))))


def bf16_gemm(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (_by_rows_operator if torch.compiler.is_compiling() else _by_rows)(x, weight, bias)


def layers_of(modules: list[Any]) -> tuple[list[Any], list[Any]]:
    """The quantised layers and the unquantised ones, less those that only hold a weight for another call."""
    vllm = importlib.import_module(LINEAR)
    quantised, plain = [], []
    indexers = [module for module in modules if hasattr(module, "wk_weights_proj")]
    fused = {getattr(indexer, name, None) for indexer in indexers for name in ("wk", "weights_proj")}
    for module in modules:
        method = getattr(module, "quant_method", None)
        # DeepSeek V4's grouped weight goes through the einsum.
        if module in fused or getattr(module, "is_bmm", False):
            continue
        if isinstance(method, vllm.UnquantizedLinearMethod):
            # A convolution keeps its weight in a linear layer that is never called.
            if isinstance(module, vllm.LinearBase) and module.weight.dim() == 2:
                plain.append(module)
        elif isinstance(method, vllm.LinearMethodBase):
            quantised.append(module)
    return quantised, plain


def _load(layer: Any, call: Callable[[Tensor, Tensor | None], object], k: int) -> str | None:
    """Whether a layer's bias reaches the kernel depends on the rank and on the model."""
    x, bias = layer.weight.new_empty((1, k), dtype=torch.bfloat16), getattr(layer, "bias", None)
    return parts.load_kernels(lambda: [call(x, each) for each in ([None] if bias is None else [None, bias])])


def _take_fp8(layer: Any, method: Any, requantise: bool) -> str | None:
    kernel = Fp8Kernel()
    reason = first(
        {
            "FP8 scales are not in blocks of 128 x 128": list(method.weight_block_size or ()) != [128, 128],
            "VLLM_USE_DEEP_GEMM_E8M0 is 1": requantise,
            "vLLM keeps the tokens in 16 bits": not hasattr(method.fp8_linear, "apply_block_scaled_mm"),
            "the model may quantise for vLLM's kernel": hasattr(layer, "_input_quant_key"),
        }
    ) or _load(layer, lambda x, bias: kernel.apply_weights(layer, x, bias), layer.weight.shape[1])
    if not reason:
        method.fp8_linear = kernel
    return reason


def _take_nvfp4(layer: Any, method: Any) -> str | None:
    if layer.weight.dtype != torch.uint8 or not hasattr(layer, "weight_scale_2"):
        return "of ModelOpt's formats only NVFP4 is taken"
    if type(method.kernel).__name__ not in WEIGHT_ONLY_KERNELS:
        return "vLLM multiplies in FP4"

    def call(x: Tensor, bias: Tensor | None) -> Tensor:
        # vLLM makes the one global scale only after loading.
        return linear(x, layer.weight, layer.weight_scale, bias, global_scale=x.new_empty((), dtype=torch.float32))

    if not (reason := _load(layer, call, 2 * layer.weight.shape[1])):
        method.kernel = Nvfp4Kernel()
    return reason


def take_quantised(layer: Any, requantise: bool) -> str | None:
    """Loads the layer's kernels and moves it onto them, or says why not."""
    method = layer.quant_method
    if (name := type(method).__name__) == "Fp8LinearMethod":
        return _take_fp8(layer, method, requantise)
    return _take_nvfp4(layer, method) if name == "ModelOptLinearMethod" else f"{name} has not been tested"


def _calls_its_method(layer: Any) -> bool:
    """Two classes have a forward pass of their own, but end in their parent's where it has no kernel for the layer."""
    if (name := type(layer).__name__) == "GateLinear":
        return bool(layer.out_dtype != torch.float32)
    if name == "DeepSeekV2FusedQkvAProjLinear":
        return not getattr(layer, "_use_min_latency_gemm", True)
    return type(layer).forward.__module__ == LINEAR


def take_bf16(layer: Any) -> str | None:
    method = layer.quant_method
    is_invariant = environment().batch_invariant or importlib.import_module("vllm.envs").VLLM_BATCH_INVARIANT
    calls_method = _calls_its_method(layer)
    reason = first(
        {
            "batch invariance is on": is_invariant,
            "the layer has kernels of its own": type(method).__name__ != "UnquantizedLinearMethod" or not calls_method,
            f"the weight is {layer.weight.dtype}": layer.weight.dtype != torch.bfloat16,
        }
    ) or _load(layer, lambda x, bias: linear(x, layer.weight, None, bias), layer.weight.shape[1])
    if not reason:
        vllm_hooks.replace(method, _gemm_impl=bf16_gemm)
    return reason
