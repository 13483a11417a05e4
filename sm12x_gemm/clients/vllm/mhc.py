"""DeepSeek V4's hyper-connections on the mHC calls, in place of vLLM's TileLang kernels."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor

from ...ops.mhc.calls import mhc_fused_post_pre, mhc_head, mhc_post, mhc_pre
from ...ops.mhc.problem import OUTPUTS, STREAMS, MhcProblem
from .. import kernels, missing, seams
from ..parts import Part, Trial, first
from ..seams import Seam
from .model import AFTER_READING, Model
from .trials import mhc as trial

LAYER = Seam("vllm.models.deepseek_v4.nvidia.model:DeepseekV4DecoderLayer")
KERNELS = "vllm.model_executor.kernels.mhc"
WARM_UPS = Seam("vllm.model_executor.warmup.jit_warmup:JitWarmupRegistry._active")

_GATES = "fn, hc_scale, hc_base, rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, n_splits"
_STREAMS, _NORM = "x, residual, post_layer_mix, comb_res_mix", "norm_weight, norm_eps"


def _pre_broadcast(x: Tensor, *mix: Any, fn_broadcast: Tensor, **norm: Any) -> tuple[Tensor, ...]:
    """The first layer, whose streams are all the embedding. `fn_broadcast` is only a shortcut to the same sums."""
    residual = x[:, None].repeat(1, STREAMS, 1)
    return residual, *mhc_pre(residual, *mix, **norm)


def _post_pre(*arguments: Any, n_splits: int = 1, tile_n: int = 1, **norm: Any) -> tuple[Tensor, ...]:
    """The two options tune TileLang's kernel. The caller goes on with the residual that is returned."""
    return mhc_fused_post_pre(*arguments, **norm)


def _in_place_of(name: str, parameters: str, ours: Callable[..., Any]) -> Seam:
    return Seam(f"{KERNELS}.tilelang:{name}", parameters, lambda theirs, *given, **named: ours(*given, **named))


# The model and its draft models import these by name, so hooking them moves all their layers at once.
HOOKS = (
    _in_place_of("mhc_pre_tilelang", f"residual, {_GATES}, {_NORM}", mhc_pre),
    _in_place_of("mhc_pre_broadcast_tilelang", f"residual, {_GATES}, {_NORM}, fn_broadcast", _pre_broadcast),
    _in_place_of("mhc_post_tilelang", _STREAMS, mhc_post),
    _in_place_of("mhc_fused_post_pre_tilelang", f"{_STREAMS}, {_GATES}, tile_n, {_NORM}", _post_pre),
    _in_place_of("mhc_fused_post_pre_tilelang_reuse_residual", f"{_STREAMS}, {_GATES}, tile_n, {_NORM}", _post_pre),
    _in_place_of("hc_head_fused_kernel_tilelang", "hs_flat, fn, hc_scale, hc_base, rms_eps, hc_eps", mhc_head),
)


def _layers(model: Model) -> dict[str, Any]:
    """Only a model of that package can have the class, and importing the package for any other would be slow."""
    package = LAYER.target.partition(".nvidia")[0] + "."
    is_v4 = any(type(module).__module__.startswith(package) for module in model.modules.values())
    return model.layers_of(LAYER) if is_v4 else {}


def _why_not(model: Model, layer: Any) -> str | None:
    return (
        model.why_unread
        or model.why_not_bfloat16
        or first({f"hc_mult is {layer.hc_mult}, not {STREAMS}": layer.hc_mult != STREAMS})
        or kernels.load_problems([MhcProblem(1, layer.hidden_size, step) for step in OUTPUTS])
    )


def _take(model: Model, layer: Any) -> None:
    # The layers have queued their TileLang kernels, which vLLM would compile with nvcc as it starts.
    registry = WARM_UPS.find().get()
    queued = {} if registry is None else registry._registrations
    seams.hook(*HOOKS)
    for kernel in [each for each in queued if type(each).__module__.startswith(KERNELS)]:
        del queued[kernel]


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    return missing.of_mhc(name, layer) if model.reads_a_checkpoint else ()


def _trial(model: Model, layer: Any) -> Trial:
    model.require_known_settings("mhc")
    return Trial(LAYER, partial(trial.run, layer, HOOKS))


PART = Part("mhc", _layers, _why_not, _take, (AFTER_READING, WARM_UPS, *HOOKS), _tensors, _trial)
