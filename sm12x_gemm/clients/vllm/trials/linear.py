"""The trial of a linear layer."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .... import reference
from ....core import runtime
from ....prewarm.trials import FP8_WITH_BYTES, HIDDEN, PARTS, WIDTH
from ....weights.schemes import SCHEMES
from ..model import LAYERS, Model
from . import throwaway

ROWS = PARTS * WIDTH
# vLLM's classes, each with a loader of its own: the sizes that make a weight of ROWS x HIDDEN, and its parts' ids.
CLASSES: dict[str, tuple[tuple[Any, ...], tuple[Any, ...]]] = {
    "QKVParallelLinear": ((HIDDEN, WIDTH, 1, 1), ("q", "k", "v")),
    "MergedColumnParallelLinear": ((HIDDEN, [WIDTH] * PARTS), tuple(range(PARTS))),
    "ColumnParallelLinear": ((HIDDEN, ROWS), ()),
    "RowParallelLinear": ((HIDDEN, ROWS), ()),
    "ReplicatedLinear": ((HIDDEN, ROWS), ()),
}


def class_for(layer: Any) -> str:
    """The nearest of CLASSES."""
    return next((kind.__name__ for kind in type(layer).__mro__ if kind.__name__ in CLASSES), "ReplicatedLinear")


def run(
    model: Model, real: Any, form: str, quantize_input: Any, take: Callable[[Any], None]
) -> list[tuple[Tensor, Tensor]]:
    """A layer like `real`, whose weights are in `form`. `take` moves it onto this library."""
    kind, draws = class_for(real), throwaway.Draws()
    sizes, ids = CLASSES[kind]
    # The prefix tells vLLM which format a checkpoint of mixed precision gives the layer.
    options = {"quant_config": None if form == "bf16" else real.quant_config, "prefix": real.prefix}
    with throwaway.configuration(model) as config:
        build = getattr(importlib.import_module(f"{LAYERS}.linear"), kind)
        layer = build(*sizes, bias=False, return_bias=False, disable_tp=True, **options)
        throwaway.require_same_method(layer, real)
        take(layer)
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(1)  # no kernel of ours reads it, but vLLM warns if its parts differ

        has_bytes = form == "fp8" and layer.weight_scale_inv.element_size() == 1
        scheme, x, expected = FP8_WITH_BYTES if has_bytes else SCHEMES[form], draws.tokens(), []
        for number, part in enumerate([(each,) for each in ids] or [()]):
            tensors = draws.weight(scheme, ROWS // max(1, len(ids)), HIDDEN, 2.0**number)
            for name, tensor in tensors.items():
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, *part)
            with torch.device("cpu"):
                expected.append(reference.linear(x, scheme.weight(tensors.values()), quantize_input=quantize_input))
        throwaway.finish_loading(model, layer)
        with throwaway.forward_pass(config):
            result = layer(x.to(runtime.current_device()))
    return list(zip(result.chunk(len(expected), 1), expected, strict=True))
