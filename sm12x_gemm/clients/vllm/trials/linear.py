"""The trial of a linear layer or an output layer."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .... import reference
from ....core import runtime
from ....prewarm.trials import HIDDEN, PARTS, WIDTH
from ....weights.layouts import Layout
from ....weights.weight import Weight
from ...seams import ChangedSeamError
from ..linear_adapters import FP8_BY_TENSOR, holder
from ..linear_kernels import kernel_of
from ..model import LAYERS, Model
from . import checkpoints, throwaway

ROWS = PARTS * WIDTH
# vLLM's classes, each with a loader of its own: the sizes that make a weight of ROWS x HIDDEN, and its parts' ids.
CLASSES: dict[str, tuple[tuple[Any, ...], tuple[Any, ...]]] = {
    "QKVParallelLinear": ((HIDDEN, WIDTH, 1, 1), ("q", "k", "v")),
    "MergedColumnParallelLinear": ((HIDDEN, [WIDTH] * PARTS), tuple(range(PARTS))),
    "ColumnParallelLinear": ((HIDDEN, ROWS), ()),
    "RowParallelLinear": ((HIDDEN, ROWS), ()),
    "ReplicatedLinear": ((HIDDEN, ROWS), ()),
    "VocabParallelEmbedding": ((ROWS, HIDDEN), ()),
}


def class_for(layer: Any) -> str:
    """The nearest of CLASSES."""
    return next((kind.__name__ for kind in type(layer).__mro__ if kind.__name__ in CLASSES), "ReplicatedLinear")


def _build(real: Any, is_quantised: bool) -> Any:
    kind = class_for(real)
    # The prefix tells vLLM which format a checkpoint of mixed precision gives the layer.
    options = {"quant_config": real.quant_config if is_quantised else None, "prefix": real.prefix, "disable_tp": True}
    if kind == "VocabParallelEmbedding":
        return importlib.import_module(f"{LAYERS}.vocab_parallel_embedding").ParallelLMHead(ROWS, HIDDEN, **options)
    build = getattr(importlib.import_module(f"{LAYERS}.linear"), kind)
    return build(*CLASSES[kind][0], bias=False, return_bias=False, **options)


def _two_values(draws: throwaway.Draws, n: int, low: float, high: float) -> Tensor:
    return torch.where(draws.normal(n, HIDDEN) > 0, high, low)


def _part(draws: throwaway.Draws, layer: Any, layout: Layout, like: Weight, n: int, size: float) -> tuple[Any, Tensor]:
    """A checkpoint's tensors for `n` of the layer's rows, and the float64 weight that they stand for."""
    kernel = kernel_of(layer)
    if (kernel and kernel.is_online) or getattr(layer, "quantizes_on_load", False):
        values = _two_values(draws, n, -size, 2 * size)  # every format holds these, or comes within 1%
        return {"weight": values.to(layer.params_dtype)}, values.double()
    if layout == FP8_BY_TENSOR:
        like = replace(like, scales=torch.empty((), dtype=torch.float32, device="meta"))
    # ModelOpt's loader repeats a scale of MXFP8 for each row of its block.
    rows, _ = getattr(getattr(holder(layer), "ctx", None), "scale_block_size", None) or (1, 1)
    tensors, weight = checkpoints.drawn(draws, layout, like, n, HIDDEN, size)
    if layout.format == "fp8" and layout.scales and (scales := tensors[layout.scales]).dim():
        weight = replace(weight, scales=scales[::rows].repeat_interleave(rows, 0))
        shape = getattr(layer, layout.scales).shape[1:]
        tensors[layout.scales] = scales[::rows].reshape(-1, *shape)
    return tensors, reference.dequantise_weight(weight).double()


def run(
    model: Model, real: Any, layout: Layout, describe: Callable[[Any], Weight], take: Callable[[Any], None]
) -> list[tuple[Tensor, Tensor]]:
    """A layer like `real`. `describe` gives its Weight on the meta device, and `take` moves it onto this library."""
    draws, ids = throwaway.Draws(), CLASSES[class_for(real)][1]
    with throwaway.configuration(model) as config:
        layer = _build(real, is_quantised=layout.scales is not None)
        if layout.scales and type(holder(layer)) is not type(holder(real)):
            raise ChangedSeamError(f"vLLM gave it {type(holder(layer)).__name__}")
        like, weights = describe(layer), []
        take(layer)
        for name in ("input_scale", "input_global_scale"):
            if getattr(layer, name, None) is not None:
                getattr(layer, name).fill_(1)
        for number, part in enumerate([(each,) for each in ids] or [()]):
            with torch.device("cpu"):
                tensors, weight = _part(draws, layer, layout, like, ROWS // max(1, len(ids)), 2.0**number)
            weights.append(weight)
            for name, tensor in tensors.items():
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, *part)
        throwaway.finish_loading(model, layer)

        kernel, pairs = kernel_of(layer), list[tuple[Tensor, Tensor]]()
        for rows in [throwaway.TOKENS, *([kernel.most_rows + 1] if kernel and kernel.most_rows else [])]:
            x = _two_values(draws, rows, -6, 6)  # no format of tokens rounds these
            with throwaway.forward_pass(config):
                tokens = x.to(runtime.current_device(), model.dtype)
                result = layer(tokens) if hasattr(layer, "return_bias") else layer.quant_method.apply(layer, tokens)
            pairs += zip(result.chunk(len(weights), 1), (x.double() @ each.T for each in weights), strict=True)
    return pairs


def load(model: Model, real: Any, is_quantised: bool, why_not: Callable[[Model, Any], object]) -> None:
    """For a dry run. Asking a part about the tiny layer loads its kernels."""
    with throwaway.configuration(model), torch.device("meta"):
        why_not(model, _build(real, is_quantised))
