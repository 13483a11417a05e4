"""SGLang's FusedMoE on `moe`. SGLang keeps its router, its weight loaders and its all-reduce."""

from collections.abc import Iterable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ...ops.moe.calls import moe
from ...weights.crossing import quantize_input_for
from ...weights.layouts import Layout
from ...weights.weight import Weight
from .. import experts, kernels, missing, seams
from ..adapters import adapter_for, adapter_of
from ..experts import HALVES
from ..parts import Part, first
from ..rows import accepted_layout
from ..seams import Options, Seam
from . import loading
from .expert_adapters import ADAPTERS, COMPRESSED_INTEGERS
from .model import SRT, Model, typed_backend, why_untested
from .tables import holder, require_method

COMBINE_INPUT = Seam(f"{SRT}.layers.moe.token_dispatcher.standard:StandardCombineInput")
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


def _run(layer: Any, halves: dict[str, Weight], quantize_input: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    config = layer.moe_runner_config
    scale = None if layer.should_fuse_routed_scaling_factor_in_topk else config.routed_scaling_factor
    options = {"swiglu_limit": config.swiglu_limit, "output_scale": 1.0 if scale is None else scale}
    return moe(x, halves["w13"], halves["w2"], ids, weights, quantize_input=quantize_input, **options)


@cache
def _on_moe(theirs: type, layout: Layout, quantize_input: Any) -> type:
    """A subclass of SGLang's method. It keeps the name, by which SGLang's loaders tell the format."""
    combine_input = COMBINE_INPUT.find()

    def apply(method: Any, layer: Any, dispatch_output: Any) -> Any:
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        halves = experts.loaded_weights(layer, layout)
        return combine_input(_run(layer, halves, quantize_input, x, routes.topk_ids, routes.topk_weights))

    def finish_loading(method: Any, layer: Any) -> None:
        loading.finish(layer, layout, lambda: loading.keep(layer, experts.finish_loading(layer, layout)))

    members = {
        "apply": apply,
        "process_weights_after_loading": finish_loading,
        "restore_weights_before_loading": lambda method, layer: None,
        "load_up_proj_weight_first": False,
    }
    return type(theirs.__name__, (theirs,), members)


def _untransposed(layer: Any, layout: Layout) -> dict[str, Tensor]:
    """Views of unloaded parameters in the checkpoint's shapes, where SGLang has made them for the transposed ones."""
    names = [f"{half}_{name}" for half in HALVES for name in layout.names]
    return {name: (each := getattr(layer, name).data).view(each.mT.shape) for name in names}


def _load_untransposed(layer: Any, layout: Layout) -> None:
    for name, view in _untransposed(layer, layout).items():
        parameter = getattr(layer, name)
        parameter.data, parameter.is_transposed = view, False
    # SGLang's loader transposes a checkpoint's tensors for the schemes that it knows by name.
    layer.scheme.__class__ = type("CompressedTensorsAsStored", (type(layer.scheme),), {})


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
    if (adapter := adapter_for(method := holder(layer), ADAPTERS)) is None:
        return f"not tested with {type(method).__name__}"
    if (runner := getattr(layer.runner_backend, "value", None)) not in adapter.runners:
        return f"SGLang has set the model up for its {runner} runner"
    if isinstance(layout := adapter.layout(method, layer), str):
        return layout
    require_method(layer, "self, layer, dispatch_output")
    stored = SimpleNamespace(**_untransposed(layer, layout)) if adapter.method == COMPRESSED_INTEGERS else layer
    quantize_input = quantize_input_for(adapter.declares_tokens(method))
    run = partial(_run, layer, experts.unloaded_weights(stored, layout), quantize_input)
    return _why_other_maths(layer) or kernels.load_experts(run, model.one_row(layer.hidden_size), layer.top_k or 1)


def _take(model: Model, layer: Any) -> None:
    method, adapter = layer.quant_method, adapter_of(holder(layer), ADAPTERS)
    layout = accepted_layout(adapter, holder(layer), layer)
    ours = _on_moe(method.__class__, layout, quantize_input_for(adapter.declares_tokens(holder(layer))))
    # FlashInfer's runners take global ids. The dispatcher now numbers this rank's experts, and gives others -1.
    seams.replace(layer.dispatcher, skip_local_expert_mapping=False)
    if adapter.method == COMPRESSED_INTEGERS:
        _load_untransposed(layer, layout)
    vars(method).pop("load_up_proj_weight_first", None)
    method.__class__ = ours


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    if not model.must_load_every_layer:
        return ()
    # A shared expert that SGLang has fused with the others comes last, and is named by that place.
    count = layer.num_local_experts
    ids = range(layer.moe_ep_rank * count, (layer.moe_ep_rank + 1) * count)
    layout = accepted_layout(adapter_of(holder(layer), ADAPTERS), holder(layer), layer)
    return experts.expected_tensors(name, layer, layout, ids, ("gate_proj", "up_proj", "down_proj"))


PART = Part("moe", _layers, _why_not, _take, (COMBINE_INPUT,), _tensors)
