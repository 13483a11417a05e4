"""The hyper-connections of SGLang's DeepSeek V4 layers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.mhc.calls import mhc_fused_post_pre, mhc_post, mhc_pre
from ...ops.mhc.problem import STREAMS, MhcProblem
from .. import kernels, missing, seams
from ..parts import Part, first
from ..report import Flag
from ..seams import Seam
from .hooks import hook
from .model import SRT, Model, module, variable, why_untested

LAYER = Seam(f"{SRT}.models.deepseek_v4:DeepseekV4DecoderLayer")
# SGLang itself sets these only to turn them off.
BACKENDS = (
    "SGLANG_OPT_DEEPGEMM_HC_PRENORM",
    "SGLANG_OPT_USE_FLASHINFER_MHC",
    "SGLANG_OPT_USE_TILELANG_MHC_PRE",
    "SGLANG_OPT_USE_TILELANG_MHC_POST",
)
FUSED_PARAMETERS = (
    "x, residual, post_layer_mix, comb_res_mix, fn, hc_scale, hc_base, rms_eps, hc_pre_eps, hc_sinkhorn_eps, "
    "hc_post_mult_value, sinkhorn_repeat, norm_weight, norm_eps"
)


def _pre(
    layer: Any,
    multiplier: float,
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    norm: Any = None,
    forward_batch: Any = None,
) -> tuple[Tensor, Tensor, Tensor, bool]:
    """The sublayer's input, the two mixes, and whether the input has passed through `norm`."""
    constants = layer.rms_norm_eps, layer.hc_eps, layer.hc_eps, multiplier, layer.hc_sinkhorn_iters
    options = {} if norm is None else {"norm_weight": norm.weight.data, "norm_eps": norm.variance_epsilon}
    post, comb, layer_input = mhc_pre(x, hc_fn, hc_scale, hc_base, *constants, **options)
    return layer_input, post.squeeze(-1), comb, norm is not None


def _post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return mhc_post(x, residual, post, comb)


def _fused(theirs: Callable[..., Any], *args: Any, norm_eps: float | None = None, **kwargs: Any) -> tuple[Tensor, ...]:
    if norm_eps is not None:
        kwargs["norm_eps"] = norm_eps
    return mhc_fused_post_pre(*args, **kwargs)


HOOK = Seam("sglang.kernels.ops.layernorm.mhc:mhc_fused_post_pre", FUSED_PARAMETERS, _fused)


def _layers(model: Model) -> dict[str, Any]:
    return {name: layer for name, layer in model.modules.items() if hasattr(layer, "hc_attn_fn")}


def _why_not(model: Model, layer: Any) -> str | None:
    if reason := model.why_unread:
        return reason
    if name := next((name for name in BACKENDS if variable(name).is_set() and variable(name).get()), None):
        return Flag(f"{name} is set")
    seams.require(
        LAYER.member("hc_pre", "self, x, hc_fn, hc_scale, hc_base, norm, forward_batch"),
        LAYER.member("hc_post", "self, x, residual, post, comb"),
    )
    has_other_streams = layer.hc_mult != STREAMS or model.config.dtype != torch.bfloat16
    return (
        first(
            {
                f"there must be {STREAMS} streams of bfloat16": has_other_streams,
                "not tested with gates that come from the sublayer before": layer.hc_cfg.pre_from_prev,
            }
        )
        or why_untested({"enable_prefill_cp": ()})
        or kernels.load_problems([MhcProblem(1, layer.hidden_size, step) for step in ("pre", "post", "post_pre")])
    )


def _take(model: Model, layer: Any) -> None:
    v4 = module("models.deepseek_v4")
    pre, forget_functions = partial(_pre, layer, v4.MHC_POST_MULT_VALUE), v4.get_mhc_ops.cache_clear
    hook(HOOK)
    forget_functions()
    seams.replace(layer, hc_pre=pre, hc_post=_post)


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    return missing.of_mhc(name, layer) if model.must_load_every_layer else ()


PART = Part("mhc", _layers, _why_not, _take, tensors=_tensors)
