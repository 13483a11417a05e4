"""vLLM's quantised linear layers on `linear`: FP8 in blocks, and NVFP4 where vLLM would keep the tokens in 16 bits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.linear.calls import linear
from .. import kernels, missing, seams
from ..adapters import adapter_for, adapter_of
from ..layers import row_scales, why_other_blocks
from ..parts import Part, Trial, first, named_backend
from ..seams import Options, Seam
from . import quantisation
from .model import AFTER_READING, LAYERS, Model
from .trials import linear as trial

LINEAR = f"{LAYERS}.linear"
UNQUANTISED = Seam(f"{LINEAR}:UnquantizedLinearMethod")
APPLY = "self, layer, x, bias"
REPLACE_PARAMETER = Seam("vllm.model_executor.utils:replace_parameter", "layer, param_name, new_tensor")
# vLLM's other NVFP4 kernels multiply in FP4, and ours for that have not been timed beside them.
WEIGHT_ONLY_KERNELS = ("MarlinNvFp4LinearKernel", "HummingNvFp4LinearKernel")
LAYER_OPTIONS = Options(
    Seam(f"{LINEAR}:LinearBase"),
    "input_size output_size bias skip_bias_add params_dtype quant_config prefix return_bias disable_tp tp_rank tp_size",
)


class Kernel:
    """Takes the place of the kernel object that one of vLLM's linear methods has chosen."""

    def __init__(self, quantize_input: Any) -> None:
        self.quantize_input = quantize_input

    def input_quant_key(self) -> None:
        """No layer before this one is to quantise for it."""

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weights stay as they were loaded."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, layer.weight_scale_inv, bias, quantize_input=self.quantize_input)

    def apply_before_loading(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        """The same call, for a survey."""
        return self.apply_weights(layer, x, bias)


class Nvfp4Kernel(Kernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM would let the largest global scale serve every part. Ours are a parameter, so any reload fills them."""
        REPLACE_PARAMETER.find()(
            layer, "weight_row_scales", row_scales(layer.weight_scale_2.data, layer.logical_widths)
        )

    def _call(self, layer: Any, x: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        return linear(
            x, layer.weight, layer.weight_scale, bias, global_scale=scales, quantize_input=self.quantize_input
        )

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._call(layer, x, bias, layer.weight_row_scales)

    def apply_before_loading(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        return self._call(layer, x, bias, x.new_empty(len(layer.weight), dtype=torch.float32))


def _why_not_fp8(model: Model, layer: Any) -> str | None:
    method = layer.quant_method
    return (
        why_other_blocks(method.weight_block_size, layer.logical_widths)
        or first({"VLLM_USE_DEEP_GEMM_E8M0 is 1": model.requantise})
        or why_backend_is_named(model, "fp8_block_w8a8")
        or first({"vLLM keeps the tokens in 16 bits": not hasattr(method.fp8_linear, "apply_block_scaled_mm")})
    )


def _why_not_nvfp4(model: Model, layer: Any) -> str | None:
    method = layer.quant_method
    if layer.weight.dtype != torch.uint8 or not hasattr(layer, "weight_scale_2"):
        return "of ModelOpt's formats only NVFP4 is taken"
    REPLACE_PARAMETER.find()
    is_weight_only = method.spec.activation is None
    flag = why_backend_is_named(model, "nvfp4_w4a16" if is_weight_only else "nvfp4_w4a4")
    if type(method.kernel).__name__ in WEIGHT_ONLY_KERNELS:
        return flag
    return (flag or f"vLLM has chosen {type(method.kernel).__name__}") if is_weight_only else "vLLM multiplies in FP4"


@dataclass(frozen=True, slots=True)
class Adapter:
    """How one of vLLM's methods holds a format."""

    method: Seam
    format: str
    parameters: tuple[str, ...]  # those that the kernel reads from the checkpoint
    member: str  # where the method keeps its kernel
    kernel: type[Kernel]
    why_not: Callable[[Model, Any], str | None]
    declares_tokens: Callable[[Any], bool]  # given the method
    options: Callable[[Any], None]  # given the method, raises if it has an option that is not known


ADAPTERS = (
    Adapter(
        Seam(f"{LAYERS}.quantization.fp8:Fp8LinearMethod"),
        "fp8",
        ("weight", "weight_scale_inv"),
        "fp8_linear",
        Kernel,
        _why_not_fp8,
        lambda method: True,
        lambda method: quantisation.FP8_OPTIONS.require_known(method.quant_config),
    ),
    Adapter(
        Seam(f"{LAYERS}.quantization.modelopt:ModelOptLinearMethod"),
        "nvfp4",
        ("weight", "weight_scale", "weight_scale_2"),
        "kernel",
        Nvfp4Kernel,
        _why_not_nvfp4,
        lambda method: method.spec.activation is not None,
        lambda method: Options(Seam(f"{LAYERS}.quantization.modelopt:CkptCtx"), "group_size").require_known(method.ctx),
    ),
)


def why_backend_is_named(model: Model, kind: str | None = None) -> str | None:
    """A backend that is named for this `kind` of quantised layer wins over the one for all."""
    chosen = model.config.kernel_config
    if for_kind := (chosen.linear_backend_per_quant or {}).get(kind):
        return named_backend({f"the backend for {kind}": for_kind})
    return named_backend({"--linear-backend": chosen.linear_backend})


def layers_with_a_method(model: Model) -> dict[str, Any]:
    """The layers that have a linear method, less those that only hold a weight for another call."""
    kind = Seam(f"{LINEAR}:LinearMethodBase").find()
    indexers = [module for module in model.modules.values() if hasattr(module, "wk_weights_proj")]
    fused = {getattr(indexer, name, None) for indexer in indexers for name in ("wk", "weights_proj")}
    return {
        name: module
        for name, module in model.modules.items()
        # DeepSeek V4's grouped weight goes through the einsum.
        if isinstance(getattr(module, "quant_method", None), kind)
        and not (module in fused or getattr(module, "is_bmm", False))
    }


def load_kernels(layer: Any, call: Callable[[Tensor, Tensor | None], object]) -> str | None:
    """Whether a layer's bias reaches the kernel depends on the rank and on the model."""
    k = layer.weight.shape[1] * (2 if layer.weight.dtype == torch.uint8 else 1)
    x, bias = layer.weight.new_empty((1, k), dtype=torch.bfloat16), getattr(layer, "bias", None)
    return kernels.load_call(lambda: [call(x, each) for each in ([None] if bias is None else [None, bias])])


def expected_tensors(model: Model, name: str, layer: Any, parameters: Iterable[str]) -> Iterable[missing.Expected]:
    if not model.reads_a_checkpoint:
        return ()
    widths = layer.output_partition_sizes
    # vLLM adds a layer's padding as a last part, which no checkpoint holds.
    widths = widths[:-1] if getattr(layer, "padding_size", 0) else widths
    bias = ["bias"] * (getattr(layer, "bias", None) is not None)
    return missing.of_linear(model.root, name, layer, [*parameters, *bias], widths)


def _layers(model: Model) -> dict[str, Any]:
    plain = UNQUANTISED.find()
    return {
        name: each for name, each in layers_with_a_method(model).items() if not isinstance(each.quant_method, plain)
    }


def _tokens(model: Model, layer: Any, adapter: Adapter) -> quantisation.Tokens:
    declares = adapter.declares_tokens(layer.quant_method)
    return quantisation.tokens_of(model, "linear", layer, layer.prefix, adapter.format, declares)


def _why_not(model: Model, layer: Any) -> str | None:
    if reason := model.why_unread or model.why_weights_stay:
        return reason
    if (adapter := adapter_for(layer.quant_method, ADAPTERS, model.is_tested)) is None:
        return f"{type(layer.quant_method).__name__} has not been tested"
    adapter.method.member("apply", APPLY).find()
    tokens = _tokens(model, layer, adapter)
    return (
        adapter.why_not(model, layer)
        or tokens.why_not_ours
        or load_kernels(layer, partial(adapter.kernel(tokens.quantize_input).apply_before_loading, layer))
    )


def _move(adapter: Adapter, quantize_input: Any, layer: Any) -> None:
    seams.replace(layer.quant_method, **{adapter.member: adapter.kernel(quantize_input)})
    # By this key vLLM's kernel asks the norm or the activation before it to quantise. They look for it at each call.
    vars(layer).pop("_input_quant_key", None)


def _take(model: Model, layer: Any) -> None:
    adapter = adapter_of(layer.quant_method, ADAPTERS)
    _move(adapter, _tokens(model, layer, adapter).quantize_input, layer)


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    return expected_tensors(model, name, layer, adapter_of(layer.quant_method, ADAPTERS).parameters)


def require_known_options(model: Model, layer: Any) -> None:
    model.require_known_settings("linear")
    if isinstance(layer, LAYER_OPTIONS.kind.find()):  # a quantised output layer is an embedding
        LAYER_OPTIONS.require_known(layer)


def _trial(model: Model, layer: Any) -> Trial:
    adapter = adapter_of(layer.quant_method, ADAPTERS)
    require_known_options(model, layer)
    adapter.options(layer.quant_method)
    quantisation.require_known_tensors(layer, (*adapter.parameters, "bias", "input_scale"))
    quantize_input = _tokens(model, layer, adapter).quantize_input
    run = partial(trial.run, model, layer, adapter.format, quantize_input, partial(_move, adapter, quantize_input))
    variant = trial.class_for(layer), adapter.declares_tokens(layer.quant_method), quantize_input
    return Trial(adapter.method, run, variant)


PART = Part("linear", _layers, _why_not, _take, (AFTER_READING,), _tensors, _trial)
