"""SGLang's quantised linear layers on `linear`. SGLang keeps its weight loaders and its collectives."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core import runtime
from ...ops.linear.calls import linear
from ...weights import layouts
from ...weights.crossing import most_exact_rows, quantize_input_for
from ...weights.formats import FORMATS
from ...weights.layouts import Layout
from .. import kernels, missing, seams
from ..adapters import adapter_for, adapter_of
from ..parts import Part, first
from ..rows import accepted_layout
from ..seams import Seam
from .hooks import hook
from .linear_adapters import ADAPTERS
from .linear_kernels import Kernel, SharedKernel, has_whole_scales
from .model import SRT, Model, module, typed_backend
from .tables import holder, require_method

LINEAR = Seam(f"{SRT}.layers.linear:LinearBase")
UNQUANTISED = Seam(f"{SRT}.layers.quantization.unquant:UnquantizedLinearMethod")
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
    **options: Any,
) -> Tensor:
    if input_scale is not None:
        return theirs(input, weight, block_size, weight_scale, input_scale=input_scale, bias=bias, **options)
    return linear(input, weight, weight_scale, bias, quantize_input=quantize_input_for(declares_tokens=True))


def _join_both_scalars(join: Callable[..., Tensor], name: str, *, q_a: Tensor, kv_a: Tensor, **options: Any) -> Tensor:
    """Of two scalars SGLang keeps the first. The other now rides along, for a layer that has a place for it."""
    joined = join(name, q_a=q_a, kv_a=kv_a, **options)
    if joined.dim() == 0:
        joined = joined.clone()
        vars(joined)["each_part"] = torch.stack([q_a, kv_a])
    return joined


JOIN = Seam(
    f"{SRT}.models.deepseek_common.utils:fuse_qkv_a_proj_tensors", "name, q_a, kv_a, quant_config", _join_both_scalars
)


def _give_each_joined_part_a_scale(model: Model, layer: Any, name: str) -> list[int]:
    """Returns the widths of the two parts."""
    hook(JOIN)
    scales = torch.nn.Parameter(getattr(layer, name).data.repeat(2), requires_grad=False)
    vars(scales)["weight_loader"] = lambda own, loaded: own.data.copy_(getattr(loaded, "each_part", loaded))
    setattr(layer, name, scales)
    queries = model.config.hf_text_config.q_lora_rank
    return [queries, layer.output_size - queries]


def linear_layers(model: Model) -> dict[str, Any]:
    kind = LINEAR.find()
    return {name: layer for name, layer in model.modules.items() if isinstance(layer, kind)}


def _widths(layer: Any) -> list[int]:
    """The rows of each part on this rank."""
    return list(getattr(layer, "output_partition_sizes", [layer.output_size]))


def expected_tensors(model: Model, name: str, layer: Any, layout: Layout) -> Iterable[missing.Expected]:
    """A bias is not among them, since SGLang's parallel layers start with one of zeros."""
    if not model.must_load_every_layer:
        return ()
    return missing.of_linear(model.root, name, layer, layout.names, _widths(layer), by_column=layout.order != "rows")


def _layers(model: Model) -> dict[str, Any]:
    return {name: each for name, each in linear_layers(model).items() if not UNQUANTISED.is_class_of(each.quant_method)}


def _kernel(model: Model, layer: Any) -> Kernel:
    adapter, method = adapter_of(holder(layer), ADAPTERS), layer.quant_method
    layout = accepted_layout(adapter, holder(layer), layer)
    if not adapter.swizzled or module("layers.quantization.fp4_utils").get_fp4_gemm_runner_backend().is_marlin():
        return Kernel(layout, _widths(layer), quantize_input_for(adapter.declares_tokens(holder(layer))))
    crossing = most_exact_rows(FORMATS["nvfp4"], 128, runtime.runtime_for(model.device).gpu) or 0
    theirs = method.process_weights_after_loading, method.apply
    return SharedKernel(layout, _widths(layer), False, crossing, adapter.swizzled, *theirs)


def _load_kernels(model: Model, layer: Any) -> str | None:
    kernel = _kernel(model, layer)
    weight = kernel.described(layer)
    x = model.one_row(FORMATS[weight.format].size(weight.values)[1])
    return kernels.load_call(lambda: linear(x, weight, bias=layer.bias, quantize_input=kernel.quantize_input))


def _why_not(model: Model, layer: Any) -> str | None:
    if reason := model.why_unread:
        return reason
    if (adapter := adapter_for(method := holder(layer), ADAPTERS)) is None:
        return f"not tested with {type(method).__name__}"
    require_method(layer, APPLY)
    if isinstance(layout := adapter.layout(method, layer), str):
        return layout
    is_v4 = type(model.root).__name__ == "DeepseekV4ForCausalLM"
    return (
        first({"the model's own code reads the layer in this format": is_v4 and layout != layouts.FP8_BLOCKS})
        or (typed_backend(adapter.flag) if adapter.flag else None)
        or _load_kernels(model, layer)
    )


def _take(model: Model, layer: Any) -> None:
    method, kernel = layer.quant_method, _kernel(model, layer)
    if kernel.layout == layouts.FP8_BLOCKS:
        # SGLang requantises weights, and quantises tokens ahead, only for functions that it knows.
        seams.replace(method, w8a8_block_fp8_linear=partial(_block_fp8, method.w8a8_block_fp8_linear))
        return
    is_joined = any(each is layer for name, each in model.modules.items() if name.endswith(JOINED))
    if is_joined and (name := has_whole_scales(layer, kernel.layout)):
        kernel.widths = _give_each_joined_part_a_scale(model, layer, name)
    members = ["apply", "process_weights_after_loading", *["apply_into"] * hasattr(method, "apply_into")]
    seams.replace(method, **{name: getattr(kernel, name) for name in members})


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    return expected_tensors(model, name, layer, _kernel(model, layer).layout)


PART = Part("linear", _layers, _why_not, _take, tensors=_tensors)
