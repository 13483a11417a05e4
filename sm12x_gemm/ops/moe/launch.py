"""Checks the arguments of `moe`, and picks its route."""

from math import inf
from typing import Any

import torch

from ...base.encoding import FLOATS
from ...base.formats import Quantising, float_code
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch
from ...core.operation import operation
from ..matmul.activation import Activation
from ..matmul.tokens import with_aligned_rows
from .layer import W2, W13, Layer, check_halves, check_result, routing_fields
from .plan import GateUpPlan
from .problem import MAX_TOP_K
from .routes import sorted_launches, unsorted_launches


def _check_routing(arguments: Arguments, tokens: int, experts: int) -> dict[str, Any]:
    ids = arguments.tensor("topk_ids", [torch.int32, torch.int64], 2)
    if len(ids) != tokens or not 1 <= ids.shape[1] <= MAX_TOP_K:
        raise arguments.error(
            f"topk_ids has shape {tuple(ids.shape)}, but must have a row for each of the {tokens} tokens in x, with 1 "
            f"to {MAX_TOP_K} experts in it."
        )
    weights = arguments.tensor("topk_weights", FLOATS, 2)
    arguments.shape("topk_weights", ids.shape, "as topk_ids has")
    for name in ("topk_ids", "topk_weights"):
        arguments.rows_contiguous(name)
    return routing_fields(arguments, experts) | {
        "ids": "topk_ids",
        "weights": "topk_weights",
        "ids_stride": byte_strides(ids)[0],
        "weights_stride": byte_strides(weights)[0],
        "weights_type": float_code(weights.dtype),
        "wide_ids": ids.dtype == torch.int64,
    }


@operation(
    "moe",
    inputs=("x", *W13, *W2, "topk_ids", "topk_weights", "expert_map"),
    outputs=("out",),
    first_input=with_aligned_rows,
)
def moe(
    arguments: Arguments,
    w13_format: str | None,
    w2_format: str | None,
    activation: Activation,
    limit: float | None,
    output_scale: float,
    quantize_input: Quantising,
) -> list[Launch]:
    x = arguments.tensor("x", [torch.bfloat16, torch.float16], 2)
    w13, w2 = check_halves(arguments, (w13_format, w2_format), activation)
    routing, out = _check_routing(arguments, len(x), len(w13.values)), check_result(arguments)
    arguments.check_device()
    top_k = arguments.tensors["topk_ids"].shape[1]
    layer = Layer(("x", x), out, w13, w2, routing, top_k, activation, inf if limit is None else limit, output_scale)
    most_exact = layer.quantises_beyond(arguments, quantize_input)
    if not len(x):
        return []
    layer.announce(arguments, most_exact)
    plans = layer.plans(arguments, most_exact)
    return (unsorted_launches if isinstance(plans[0], GateUpPlan) else sorted_launches)(arguments, layer, *plans)
