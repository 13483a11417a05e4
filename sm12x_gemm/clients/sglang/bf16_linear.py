"""SGLang's 16-bit linear layers on `linear`, for few rows. SGLang never repacks them, so any model's will do."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ...ops.linear.calls import linear
from ...weights import layouts
from .. import alias, kernels, seams
from ..layers import is_small_bf16_call
from ..parts import Part, first
from .linear import APPLY, UNQUANTISED, expected_tensors, linear_layers
from .model import Model, typed_backend


def _apply(theirs: Callable[..., Tensor], layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, layer.weight, None, bias) if is_small_bf16_call(x, layer.weight) else theirs(layer, x, bias)


def _layers(model: Model) -> dict[str, Any]:
    """Qwen keeps a convolution's weight in a linear layer, and never calls it."""
    return {
        name: layer
        for name, layer in linear_layers(model).items()
        if UNQUANTISED.is_class_of(layer.quant_method) and layer.weight.dim() == 2
    }


def _why_not(model: Model, layer: Any) -> str | None:
    has_rival = model.is_sm12x and not alias.user_asked_for_takeover()
    return (
        first(
            {
                "SGLang has an SM12x kernel for it, which SM12X_GEMM_TAKEOVER=1 replaces": has_rival,
                f"the weight is {layer.weight.dtype}": layer.weight.dtype != model.config.dtype,
            }
        )
        or typed_backend("bf16_gemm_backend")
        or kernels.load_call(lambda: linear(model.one_row(layer.weight.shape[1]), layer.weight, None, layer.bias))
    )


def _take(model: Model, layer: Any) -> None:
    seams.replace(layer.quant_method, apply=partial(_apply, layer.quant_method.apply))


SEAMS = (UNQUANTISED.member("apply", APPLY),)
PART = Part("bf16_linear", _layers, _why_not, _take, SEAMS, partial(expected_tensors, layout=layouts.BF16))
