"""DeepSeek V4.1's grouped `wo_a` in MXFP8. On SM12x vLLM would widen it to bf16, as it has no einsum for it there.

The model sends a weight that is still FP8 to DeepGEMM's einsum, which is this library's.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ...ops.gemm.einsum import fp8_einsum
from ...weights import layouts
from .. import kernels, missing, seams
from ..parts import Part, first
from . import linear, quantisation
from .linear_adapters import QUANTISATION
from .model import REPLACE_PARAMETER, Model, capability

METHOD = seams.Seam(f"{QUANTISATION}.modelopt:ModelOptLinearMethod")
RECIPE = 1, 1, 32


def _layers(model: Model) -> dict[str, Any]:
    grouped = {name: each for name, each in model.modules.items() if getattr(each, "is_bmm", False)}
    return {
        name: each
        for name, each in grouped.items()
        if capability()[0] == 12 and METHOD.is_class_of(each.quant_method) and linear.format_name(each) == "MXFP8"
    }


def _by_group(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    values, scales = (
        getattr(layer, name).data.unflatten(0, (layer.bmm_batch_size, -1)) for name in layouts.MXFP8.names
    )
    return values, scales.view(torch.float8_e8m0fnu)


def _survey(layer: Any) -> None:
    values, scales = (torch.empty_like(each, device="meta") for each in _by_group(layer))
    groups, n, k = values.shape
    tokens = values.new_empty((1, groups, k)), values.new_empty((1, groups, k // 128), dtype=torch.int32)
    out = values.new_empty((1, groups, n), dtype=torch.bfloat16)
    fp8_einsum("bhr,hdr->bhd", tokens, (values, scales), out, recipe=RECIPE)


def _why_not(model: Model, layer: Any) -> str | None:
    tokens = quantisation.tokens_of(model, "linear", layer, layer.prefix, "fp8", declares=True)
    return (
        model.why_unread
        or model.why_weights_stay
        or model.why_not_bfloat16
        or linear.why_backend_is_named(model, "mxfp8")
        or tokens.why_not_ours
        or first(
            {
                "the einsum would quantise its tokens": not tokens.quantize_input,
                "a grouped weight has no trial for an untested release": not model.is_tested,
            }
        )
        or kernels.load_call(lambda: _survey(layer))
    )


def _keep_in_fp8(layer: Any) -> None:
    for name, tensor in zip(layouts.MXFP8.names, _by_group(layer), strict=True):
        REPLACE_PARAMETER.find()(layer, name, tensor)


def _take(model: Model, layer: Any) -> None:
    seams.replace(layer.quant_method, process_weights_after_loading=_keep_in_fp8)


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    return linear.expected_tensors(model, name, layer, layouts.MXFP8.names)


PART = Part("linear", _layers, _why_not, _take, linear.SEAMS, _tensors)
