"""vLLM's bf16 linear layers on `linear`, for calls of few rows. vLLM never repacks them, so any model's will do."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...base.environment import environment
from ...ops.linear.calls import linear
from .. import missing, seams
from ..layers import is_small_bf16_call
from ..parts import Part, Trial, first
from ..seams import Seam
from . import linear as linears
from .model import AFTER_READING, LAYERS, Model, variable
from .trials import linear as trial

USUAL_GEMM = Seam(f"{LAYERS}.utils:cuda_unquantized_gemm", "layer, x, weight, bias")


def _by_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Other calls are those that vLLM would have made."""
    if is_small_bf16_call(x, weight):
        return linear(x, weight, None, bias)
    return torch.nn.functional.linear(x, weight, bias)


# vLLM runs one compiled graph for every number of rows, so the graph must not see the choice.
_by_rows_operator = torch.library.custom_op("sm12x_gemm::vllm_bf16_linear", _by_rows, mutates_args=())
_by_rows_operator.register_fake(lambda x, weight, bias: x.new_empty((*x.shape[:-1], len(weight))))


def gemm(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (_by_rows_operator if torch.compiler.is_compiling() else _by_rows)(x, weight, bias)


def _layers(model: Model) -> dict[str, Any]:
    plain, kind = linears.UNQUANTISED.find(), linears.LAYER_OPTIONS.kind.find()
    return {
        name: layer
        for name, layer in linears.layers_with_a_method(model).items()
        # A convolution keeps its weight in a linear layer that is never called.
        if isinstance(layer.quant_method, plain) and isinstance(layer, kind) and layer.weight.dim() == 2
    }


def _calls_its_method(layer: Any) -> bool:
    """Two classes have a forward pass of their own, but end in their parent's where it has no kernel for the layer."""
    if (name := type(layer).__name__) == "GateLinear":
        return bool(layer.out_dtype != torch.float32)
    if name == "DeepSeekV2FusedQkvAProjLinear":
        return not getattr(layer, "_use_min_latency_gemm", True)
    return type(layer).forward.__module__ == linears.LINEAR


def _why_not(model: Model, layer: Any) -> str | None:
    method, own_kernels = layer.quant_method, "the layer has kernels of its own"
    return (
        model.why_weights_stay
        or first(
            {
                "batch invariance is on": environment().batch_invariant or variable("VLLM_BATCH_INVARIANT"),
                own_kernels: type(method) is not linears.UNQUANTISED.find() or not _calls_its_method(layer),
                f"the weight is {layer.weight.dtype}": layer.weight.dtype != torch.bfloat16,
            }
        )
        or linears.why_backend_is_named(model)
        or first({own_kernels: method._gemm_impl not in (USUAL_GEMM.find(), gemm)})
        or linears.load_kernels(layer, lambda x, bias: linear(x, layer.weight, None, bias))
    )


def _move(layer: Any) -> None:
    seams.replace(layer.quant_method, _gemm_impl=gemm)


def _tensors(model: Model, name: str, layer: Any) -> Iterable[missing.Expected]:
    """A draft model, or one whose code has not been read, may build layers that it neither loads nor calls."""
    return () if model.is_draft or model.why_unread else linears.expected_tensors(model, name, layer, ["weight"])


def _trial(model: Model, layer: Any) -> Trial:
    linears.require_known_options(model, layer)
    return Trial(linears.UNQUANTISED, partial(trial.run, model, layer, "bf16", False, _move), trial.class_for(layer))


SEAMS = AFTER_READING, USUAL_GEMM, linears.UNQUANTISED.member("apply", linears.APPLY)
PART = Part("bf16_linear", _layers, _why_not, lambda model, layer: _move(layer), SEAMS, _tensors, _trial)
