"""SGLang's FusedMoE on `moe`. SGLang keeps its router, its weight loaders and its all-reduce."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor

from ...ops.moe.calls import moe
from ...weights.crossing import quantize_input_for
from .. import kernels, missing, seams
from ..adapters import adapter_for, adapter_of
from ..layers import BLOCK, expert_weights, has_whole_blocks
from ..parts import Part, first
from ..seams import Options, Seam
from .model import SRT, Model, setting, typed_backend, variable, why_untested

QUANTISATION = f"{SRT}.layers.quantization"
COMBINE_INPUT = Seam(f"{SRT}.layers.moe.token_dispatcher.standard:StandardCombineInput")


def _why_not_fp8(layer: Any) -> str | None:
    method = layer.quant_method
    blocks = (method.weight_block_size, method.w2_weight_block_size or method.weight_block_size)
    is_whole = layer.intermediate_size_per_partition % BLOCK == 0 and all(map(has_whole_blocks, blocks))
    reason = f"FP8 experts must have whole blocks of {BLOCK} x {BLOCK} on each rank"
    return reason if method.is_fp4_expert or not is_whole else None


def _why_not_nvfp4(layer: Any) -> str | None:
    config = layer.quant_method.quant_config
    if not config.is_checkpoint_nvfp4_serialized:
        return "the experts are quantised as they load"
    asks_for_fp4 = config.use_per_token_activation
    return "SGLANG_FLASHINFER_NVFP4_PER_TOKEN_ACTIVATION asks for an activation format" if asks_for_fp4 else None


def _why_not_mxfp4(layer: Any) -> str | None:
    asks_for_fp8 = setting("flashinfer_mxfp4_moe_precision") == "fp8"
    return "--flashinfer-mxfp4-moe-precision asks for an activation format" if asks_for_fp8 else None


@dataclass(frozen=True, slots=True)
class Adapter:
    """How one of SGLang's methods holds a format."""

    method: Seam
    format: str
    endings: tuple[str, ...]  # after "w13_" and "w2_", the names of the parameters that make a weight of `moe`
    # Those that SGLang picks by itself. A runner decides how the model routes and scales, so others are left.
    runners: tuple[str, ...]
    declares_tokens: Callable[[Any], bool]  # given the method. The user may ask for 16 bits all the same
    why_not: Callable[[Any], str | None] = lambda layer: None


ADAPTERS = (
    Adapter(
        Seam(f"{QUANTISATION}.fp8:Fp8MoEMethod"),
        "fp8",
        ("weight", "weight_scale_inv"),
        ("triton",),
        lambda method: True,
        _why_not_fp8,
    ),
    Adapter(
        Seam(f"{QUANTISATION}.modelopt_quant:ModelOptNvFp4FusedMoEMethod"),
        "nvfp4",
        ("weight", "weight_scale", "weight_scale_2"),
        ("flashinfer_cutlass", "marlin"),
        lambda method: not (method.quant_config.is_w4a16 or variable("SGLANG_FLASHINFER_CUTEDSL_NVFP4_W4A16").get()),
        _why_not_nvfp4,
    ),
    Adapter(
        Seam(f"{QUANTISATION}.mxfp4_flashinfer_cutlass_moe:Mxfp4FlashinferCutlassMoEMethod"),
        "mxfp4",
        ("weight", "weight_scale_inv"),
        ("flashinfer_mxfp4",),
        lambda method: setting("flashinfer_mxfp4_moe_precision") != "bf16",
        _why_not_mxfp4,
    ),
    Adapter(
        Seam(f"{QUANTISATION}.unquant:UnquantizedFusedMoEMethod"),
        "bf16",
        ("weight",),
        ("triton",),
        lambda method: False,
    ),
)
TESTED: dict[str, tuple[object, ...]] = {
    "moe_a2a_backend": ("none",),
    "enable_eplb": (),
    "elastic_ep_backend": (),
    "dwdp_size": (1,),
    "enable_single_batch_overlap": (),
}
RUNNER_OPTIONS = Options(
    Seam(f"{SRT}.layers.moe.moe_runner.base:MoeRunnerConfig"),
    "num_experts num_local_experts num_fused_shared_experts top_k hidden_size intermediate_size_per_partition "
    "params_dtype layer layer_id runner_backend routing_method_type inplace routed_scaling_factor swiglu_limit "
    "gate_up_interleaved",
)


def _quantize_input(layer: Any, adapter: Adapter) -> Any:
    return quantize_input_for(adapter.declares_tokens(layer.quant_method))


def _run(layer: Any, endings: tuple[str, ...], quantize_input: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    config = layer.moe_runner_config
    scale = None if layer.should_fuse_routed_scaling_factor_in_topk else config.routed_scaling_factor
    options = {"swiglu_limit": config.swiglu_limit, "output_scale": 1.0 if scale is None else scale}
    return moe(x, *expert_weights(layer, endings), ids, weights, quantize_input=quantize_input, **options)


def _leave_as_loaded(method: Any, layer: Any) -> None:
    """The kernels read the weights as they are loaded, so a reload needs nothing either."""


@cache
def _on_moe(theirs: type, endings: tuple[str, ...], quantize_input: Any) -> type:
    """A subclass of SGLang's method. It keeps the name, by which SGLang's loaders tell the format."""
    combine_input = COMBINE_INPUT.find()

    def apply(method: Any, layer: Any, dispatch_output: Any) -> Any:
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        return combine_input(_run(layer, endings, quantize_input, x, routes.topk_ids, routes.topk_weights))

    members = {"apply": apply, "process_weights_after_loading": _leave_as_loaded, "load_up_proj_weight_first": False}
    return type(theirs.__name__, (theirs,), members)


def _why_other_maths(layer: Any) -> str | None:
    if option := RUNNER_OPTIONS.first_unknown(layer.moe_runner_config):
        return f"not tested with experts whose {option}"
    has_shared_slots = layer.moe_ep_size > 1 and layer.num_fused_shared_experts
    return first(
        {
            "not tested with experts that have a bias": layer.with_bias,
            "SGLang gathers FP4 tokens from the other ranks": layer.dispatcher.fp4_allgather,
            "not tested with a fused shared expert under expert parallelism": has_shared_slots,
        }
    )


def _layers(model: Model) -> dict[str, Any]:
    modules = model.modules.items()
    return {
        name: each for name, each in modules if hasattr(each, "moe_runner_config") and hasattr(each, "quant_method")
    }


def _why_not(model: Model, layer: Any) -> str | None:
    # A named runner may bring a method of its own, so the flag comes before the format.
    if reason := model.why_unread or why_untested(TESTED) or typed_backend("moe_runner_backend"):
        return reason
    if (adapter := adapter_for(layer.quant_method, ADAPTERS)) is None:
        return f"not tested with {type(layer.quant_method).__name__}"
    if (runner := getattr(layer.runner_backend, "value", None)) not in adapter.runners:
        return f"SGLang has set the model up for its {runner} runner"
    seams.require(
        adapter.method.member("apply", "self, layer, dispatch_output"),
        adapter.method.member("process_weights_after_loading", "self, layer"),
    )
    run = partial(_run, layer, adapter.endings, _quantize_input(layer, adapter))
    return (
        adapter.why_not(layer)
        or _why_other_maths(layer)
        or kernels.load_experts(run, model.one_row(layer.hidden_size), layer.top_k or 1)
    )


def _take(model: Model, layer: Any) -> None:
    method = layer.quant_method
    adapter = adapter_of(method, ADAPTERS)
    ours = _on_moe(method.__class__, adapter.endings, _quantize_input(layer, adapter))
    # FlashInfer's runners take global ids. The dispatcher now numbers this rank's experts, and gives others -1.
    seams.replace(layer.dispatcher, skip_local_expert_mapping=False)
    method.__class__ = ours


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    if not model.must_load_every_layer:
        return ()
    # A shared expert that SGLang has fused with the others comes last, and is named by that place.
    count = layer.num_local_experts
    ids = range(layer.moe_ep_rank * count, (layer.moe_ep_rank + 1) * count)
    endings = adapter_of(layer.quant_method, ADAPTERS).endings
    return missing.of_experts(name, layer, endings, ids, ("gate_proj", "up_proj", "down_proj"))


PART = Part("moe", _layers, _why_not, _take, (COMBINE_INPUT,), _tensors)
