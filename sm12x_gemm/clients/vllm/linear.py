"""vLLM's quantised linear layers and output layers on `linear`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...base.integers import align
from ...core import runtime
from ...ops.linear.calls import linear
from ...weights import layouts
from ...weights.crossing import most_exact_rows
from ...weights.formats import FORMATS, swizzled_shape
from ...weights.layouts import Layout
from ...weights.weight import Weight
from .. import kernels, missing, seams
from ..adapters import adapter_for, adapter_of
from ..layers import has_whole_blocks
from ..parts import Part, Trial, first, named_backend
from ..seams import Options, Seam
from . import linear_kernels, quantisation
from .linear_adapters import ADAPTERS, FP8_BY_TENSOR, TRANSPOSED, LinearAdapter, holder, loaded_dtype, size_of
from .linear_kernels import Kernel, SharedFp8Kernel, SharedNvfp4Kernel, kernel_of
from .model import AFTER_READING, LAYERS, LOAD_PROGRESS, REPLACE_PARAMETER, Model, is_batch_invariant
from .trials import linear as trial

LINEAR, EMBEDDING = f"{LAYERS}.linear", f"{LAYERS}.vocab_parallel_embedding"
UNQUANTISED = Seam(f"{LINEAR}:UnquantizedLinearMethod")
PLAIN_EMBEDDING = Seam(f"{EMBEDDING}:UnquantizedEmbeddingMethod")
APPLY = "self, layer, x, bias"
LAYER_OPTIONS = Options(
    Seam(f"{LINEAR}:LinearBase"),
    "input_size output_size bias skip_bias_add params_dtype quant_config prefix return_bias disable_tp tp_rank tp_size",
)
# vLLM's kernels, by how their names start. The first kind keeps the tokens in 16 bits whatever a checkpoint declares.
WEIGHT_ONLY_KERNELS, FP8_KERNELS = ("Marlin", "Humming"), ("Cutlass", "FlashInfer")
# These multiply in FP4, on values that are at most padded and on scales in CUTLASS's order.
SWIZZLING_KERNELS = tuple(
    f"{name}NvFp4LinearKernel"
    for name in ("Cutlass", "FlashInferCutlass", "FlashInferB12x", "FlashInferCudnn", "FlashInferCuteDsl")
)
CHOOSE_FP8_KERNEL = Seam("vllm.model_executor.kernels.linear:init_fp8_linear_kernel")
BY_ROW_KEY = Seam(f"{LAYERS}.quantization.utils.quant_utils:kFp8StaticChannelSym")
# What a layer may have beside its layout's tensors: they concern quantised tokens, or repeat what the others tell.
INPUT_SCALES = "input_scale", "input_global_scale"
IDLE_TENSORS = "bias", *INPUT_SCALES, "weight_shape", "w_zp", "qzeros"


def why_backend_is_named(model: Model, kind: str | None = None) -> str | None:
    """A backend that is named for this `kind` of quantised layer wins over the one for all."""
    chosen = model.config.kernel_config
    if for_kind := (chosen.linear_backend_per_quant or {}).get(kind):
        return named_backend({f"the backend for {kind}": for_kind})
    return named_backend({"--linear-backend": chosen.linear_backend})


def _backend_kind(layout: Layout, declares_tokens: bool) -> str:
    if layout.format == "nvfp4":
        return "nvfp4_w4a4" if declares_tokens else "nvfp4_w4a16"
    if layout.format == "fp8" and layout != layouts.MXFP8:
        return "w8a16_fp8" if not declares_tokens else "fp8_w8a8" if layout in TRANSPOSED else "fp8_block_w8a8"
    return "mixed_precision" if FORMATS[layout.format].is_integer else layout.name.lower()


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


def is_unquantised(method: Any) -> bool:
    """For the method of a linear layer or an output layer. A model may have a subclass with kernels of its own."""
    return isinstance(method, (UNQUANTISED.find(), PLAIN_EMBEDDING.find()))


def is_head(layer: Any) -> bool:
    """For a layer of either part. An output layer is one of vLLM's embeddings."""
    return not isinstance(layer, LAYER_OPTIONS.kind.find())


def load_kernels(model: Model, layer: Any, weight: Weight, **options: Any) -> str | None:
    """For a weight on the meta device. Whether a layer's bias reaches the kernel depends on the rank and the model."""
    x = torch.empty((1, FORMATS[weight.format].size(weight.values)[1]), dtype=model.dtype, device="meta")
    biases = [None] if (bias := getattr(layer, "bias", None)) is None else [None, _on_meta(bias)]
    return kernels.load_call(lambda: [linear(x, weight, bias=each, **options) for each in biases])


def _must_load(model: Model, layer: Any) -> bool:
    """A draft's output layer may give way to its target's."""
    return model.reads_a_checkpoint and not (model.is_draft and is_head(layer))


def expected_tensors(
    model: Model, name: str, layer: Any, parameters: Iterable[str], by_column: bool = False
) -> Iterable[missing.Expected]:
    if not _must_load(model, layer):
        return ()
    widths, padding = layer.output_partition_sizes, 0
    if not is_head(layer) and getattr(layer, "padding_size", None):
        *widths, padding = widths  # vLLM adds it as a last part, which no checkpoint holds
    bias = ["bias"] * (getattr(layer, "bias", None) is not None)
    return missing.of_linear(model.root, name, layer, [*parameters, *bias], widths, padding, by_column)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _described(layer: Any, adapter: LinearAdapter, layout: Layout) -> Weight:
    if adapter.makes is None:
        tensors = {name: _on_meta(getattr(layer, name)) for name in layout.names}
        return linear_kernels.as_weight(layout, tensors, layer.output_partition_sizes)
    return adapter.makes.in_an_engine(layer.params_dtype).on_meta(size_of(layer))


def _held(layer: Any) -> tuple[LinearAdapter, Layout] | None:
    if (adapter := adapter_for(method := holder(layer), ADAPTERS)) is None:
        return None
    return None if isinstance(layout := adapter.layout(method, layer), str) else (adapter, layout)


def format_name(layer: Any) -> str:
    """What to call the format of a linear layer or an output layer, whether it is taken or not."""
    if held := _held(layer):
        return held[1].name
    if is_unquantised(method := holder(layer)):
        return {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(loaded_dtype(layer), "float32")
    return type(method).__name__


def stored_bytes(layer: Any) -> int:
    """What a call reads of this layer. Ask before it is loaded, when a weight may have yet to be quantised."""
    if isinstance(holder(layer), UNQUANTISED.find()):
        return int(layer.weight.numel() * loaded_dtype(layer).itemsize)
    if (held := _held(layer)) is None:
        return sum(each.nbytes for each in layer.parameters(recurse=False))
    weight = _described(layer, *held)
    return sum(each.nbytes for each in (weight.values, weight.scales, weight.zeros) if each is not None)


def _for_rows(theirs: Any) -> Any:
    """The kernel that vLLM would choose if the weight had a scale for each row."""
    config = theirs.config
    kept = {
        name: getattr(config, name) for name in ("activation_quant_key", "input_dtype", "out_dtype", "weight_shape")
    }
    return CHOOSE_FP8_KERNEL.find()(weight_quant_key=BY_ROW_KEY.find(), **kept)


def _kernel(model: Model, layer: Any, adapter: LinearAdapter) -> Kernel | str:
    """What would run this layer, or why nothing of ours may. It changes nothing."""
    method = holder(layer)
    if isinstance(layout := adapter.layout(method, layer), str):
        return layout
    declares = adapter.declares_tokens(method)
    tokens = quantisation.tokens_of(model, "linear", layer, layer.prefix, layout.format, declares)
    is_requantised = model.requantise and declares and has_whole_blocks(getattr(layer, "weight_block_size", None))
    if reason := (
        first({"VLLM_USE_DEEP_GEMM_E8M0 is 1": is_requantised})
        or why_backend_is_named(model, _backend_kind(layout, declares))
        or tokens.why_not_ours
    ):
        return reason

    weight, (n, k), is_online = _described(layer, adapter, layout), size_of(layer), adapter.makes is not None
    theirs = getattr(method, adapter.member) if adapter.member else None
    name, gpu = type(theirs).__name__, runtime.runtime_for(runtime.current_device()).gpu
    # With two kernels, a row's result would depend on the size of its batch.
    is_invariant = is_batch_invariant()
    crossing = None if is_invariant else most_exact_rows(FORMATS[layout.format], 128, gpu)

    # vLLM's FP8 kernels would pad other sizes.
    if layout in TRANSPOSED and tokens.quantize_input and crossing and name.startswith(FP8_KERNELS) and n % 16 == 0:
        theirs = (
            _for_rows(theirs)
            if layout == FP8_BY_TENSOR and not is_online and layer.weight_scale.numel() > 1
            else theirs
        )
        return SharedFp8Kernel(layout, weight, tokens.quantize_input, is_online, theirs, crossing)
    # Ours multiply FP4 by FP4 too, but have not been timed beside vLLM's kernels for that.
    is_asked_for_16_bits = declares and not tokens.quantize_input
    if layout.format.endswith("fp4") and not (name.startswith(WEIGHT_ONLY_KERNELS) or is_asked_for_16_bits):
        if name not in SWIZZLING_KERNELS or not crossing:
            return "batch invariance is on, and vLLM multiplies in FP4" if is_invariant else f"vLLM has chosen {name}"
        assert weight.scales is not None
        scales = weight.scales.new_empty(swizzled_shape(weight.values))
        values = weight.values.new_empty((n, align(k, 32) // 2))[:, : k // 2]
        return SharedNvfp4Kernel(layout, replace(weight, values=values, scales=scales), False, False, theirs, crossing)
    return Kernel(layout, weight, tokens.quantize_input, is_online)


def why_not(model: Model, layer: Any) -> str | None:
    if reason := model.why_unread or model.why_base_weights_stay:
        return reason
    if (adapter := adapter_for(holder(layer), ADAPTERS, model.is_tested)) is None:
        return f"{type(holder(layer)).__name__} has not been tested"
    method = Seam.class_of(layer.quant_method)
    seams.require(method.member("apply", APPLY), method.member("process_weights_after_loading", "self, layer"))
    if isinstance(kernel := _kernel(model, layer, adapter), str):
        return kernel
    return load_kernels(model, layer, kernel.described, quantize_input=kernel.quantize_input)


def take(model: Model, layer: Any) -> None:
    method, inner = layer.quant_method, holder(layer)
    kernel = _kernel(model, layer, adapter := adapter_of(inner, ADAPTERS))
    assert not isinstance(kernel, str)

    def sm12x_gemm(*arguments: Any, **options: Any) -> Kernel:
        """vLLM logs this name as that of the kernel's class."""
        return kernel

    if adapter.member:
        seams.replace(inner, **{adapter.member: sm12x_gemm if adapter.member == "kernel_cls" else kernel})
    after_reading = partial(kernel.after_reading, method.process_weights_after_loading)
    seams.replace(method, apply=kernel.apply_weights, process_weights_after_loading=after_reading)
    if kernel.is_transposed and hasattr(inner, "use_marlin"):
        inner.use_marlin = True  # MLA then asks the layer for its weight's values, and does not read the scales itself
    layer.sm12x_kernel = kernel
    kernel.attach(layer)


def _once_it_is_whole(name: str, least: int, quantise: Callable[[Any], None], layer: Any) -> None:
    """A weight that is quantised as it loads has no memory before that, so vLLM's count stands in for our marks."""
    progress = LOAD_PROGRESS.find()(layer)
    is_first_load = progress.can_load() and progress.kernel_tensors is None
    if is_first_load and progress.load_numel < least:
        raise missing.lacking("linear", [f"{name}.weight" + " in part" * bool(progress.load_numel)])
    quantise(layer)


def _take_and_watch(model: Model, layer: Any) -> None:
    take(model, layer)
    kernel, method = kernel_of(layer), layer.quant_method
    # vLLM checks a weight that it requantises itself.
    if kernel and kernel.is_online and _must_load(model, layer) and method.requantization_source is None:
        n, k = size_of(layer)
        rows = layer.num_org_embeddings_per_partition if is_head(layer) else n - getattr(layer, "padding_size", 0)
        quantise = method.process_weights_after_loading
        method.process_weights_after_loading = partial(_once_it_is_whole, layer.prefix, rows * k, quantise)


def _layers(model: Model) -> dict[str, Any]:
    plain = UNQUANTISED.find()
    return {name: each for name, each in layers_with_a_method(model).items() if not isinstance(holder(each), plain)}


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    kernel = _kernel(model, layer, adapter_of(holder(layer), ADAPTERS))
    if isinstance(kernel, str) or kernel.is_online:
        return ()
    inputs = [each for each in INPUT_SCALES if kernel.most_rows and getattr(layer, each, None) is not None]
    return expected_tensors(model, name, layer, [*kernel.layout.names, *inputs], kernel.layout.order != "rows")


def require_known_options(model: Model, layer: Any) -> None:
    model.require_known_settings("linear")
    if not is_head(layer):
        LAYER_OPTIONS.require_known(layer)


def _trial(model: Model, layer: Any) -> Trial:
    adapter = adapter_of(method := holder(layer), ADAPTERS)
    kernel = _kernel(model, layer, adapter)
    assert not isinstance(kernel, str)
    require_known_options(model, layer)
    adapter.options(method)
    if getattr(method, "requantization_source", None) is not None:
        raise seams.ChangedSeamError("requantising has no trial for an untested release")
    quantisation.require_known_tensors(layer, (*kernel.layout.names, *IDLE_TENSORS))
    variant = trial.class_for(layer), type(kernel).__name__, kernel.layout, kernel.quantize_input
    describe = partial(_described, adapter=adapter, layout=kernel.layout)
    run = partial(trial.run, model, layer, kernel.layout, describe, partial(take, model))
    return Trial(adapter.method, run, variant, partial(trial.load, model, layer, True, why_not))


SEAMS = AFTER_READING, REPLACE_PARAMETER
PART = Part("linear", _layers, why_not, _take_and_watch, SEAMS, _tensors, _trial)
