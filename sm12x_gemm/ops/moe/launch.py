"""Checks the arguments of `moe`, and picks its route."""

from math import inf
from typing import Any

import torch

from ...base.encoding import FLOATS
from ...base.environment import environment
from ...base.formats import FEW_TOKENS, FLOAT_TYPES, Quantising, float_code
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, announce, choose
from ...core.operation import operation
from ...weights.crossing import most_exact_rows
from ..matmul.activation import Activation, rows_of_a_column
from ..matmul.operand import check_weight
from ..matmul.tokens import with_aligned_rows
from .layer import W2, W13, Layer
from .plan import GateUpPlan
from .problem import MAX_EXPERTS, MAX_SIDE, MAX_TOP_K
from .routes import sorted_launches, unsorted_launches

MAX_IDS = 1 << 20  # entries of expert_map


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
    id_count = experts
    if arguments.tensors["expert_map"] is not None:
        id_count = len(arguments.tensor("expert_map", [torch.int32], 1))
        arguments.limit("the number of entries in expert_map", id_count, MAX_IDS)
        arguments.contiguous("expert_map")
    return {
        "ids": "topk_ids",
        "weights": "topk_weights",
        "map": "expert_map",
        "ids_stride": byte_strides(ids)[0],
        "weights_stride": byte_strides(weights)[0],
        "id_count": id_count,
        "experts": experts,
        "weights_type": float_code(weights.dtype),
        "wide_ids": ids.dtype == torch.int64,
    }


def _quantises_beyond(arguments: Arguments, layer: Layer, wish: Quantising) -> int | None:
    """The number of slots beyond which the tokens are quantised, or None if they never are."""
    first, second = layer.w13.matrix, layer.w2.matrix
    is_able = first.format == second.format and first.takes_quantised_tokens and second.takes_quantised_tokens
    if wish == "prefill":
        most = [most_exact_rows(each.format, each.scale_depth, arguments.gpu) or 0 for each in (first, second)]
        if not (is_able and all(most)):
            return None
        # The slots spread over all experts, those of other ranks too.
        spread = max(most[0] * layer.routing["id_count"], FEW_TOKENS * layer.top_k)
        return 0 if environment().batch_invariant else spread
    if wish and not is_able:
        raise arguments.error(
            f"quantize_input is True, but needs w13 and w2 in one format of FP8 or FP4, with plain scales and sizes "
            f"that are multiples of 32. They are {first.format.name} and {second.format.name}."
        )
    return 0 if wish else None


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
    (tokens, hidden_size), x_type = x.shape, FLOAT_TYPES[x.dtype]
    parts = rows_of_a_column(activation)
    w13 = check_weight(arguments, W13, w13_format, 3, x_type, parts)
    w2 = check_weight(arguments, W2, w2_format, 3, x_type)
    experts, width = len(w13.values), w2.matrix.k
    first, second = ((len(each.values), each.matrix.n, each.matrix.k) for each in (w13, w2))
    if (first, second) != ((experts, parts * width, hidden_size), (experts, hidden_size, width)):
        raise arguments.error(
            f"w13 holds {first} values and w2 {second}, but for x of shape {tuple(x.shape)} they must hold "
            f"(experts, {'2 * ' * (parts - 1)}width, {hidden_size}) and (experts, {hidden_size}, width)."
        )
    multiple = max(each.matrix.format.expert_multiple for each in (w13, w2))
    if any(side % multiple or not 0 < side <= MAX_SIDE for side in (hidden_size, width)):
        raise arguments.error(
            f"w2 holds {second} values, but the hidden size and the width must be multiples of {multiple}, up to "
            f"{MAX_SIDE}."
        )
    if not 1 <= experts <= MAX_EXPERTS:
        raise arguments.error(f"w13 holds {experts} experts, but must hold 1 to {MAX_EXPERTS}.")
    if activation == "swigluoai" and getattr(arguments.tensors[W13.scales], "ndim", 0) == 4:
        raise arguments.error(
            f"{W13.scales} has four dimensions, but must have three where gate and up rows alternate."
        )
    routing = _check_routing(arguments, tokens, experts)
    out = arguments.tensor("out", [x.dtype], 2)
    arguments.shape("out", x.shape, "as x has")
    for name in ("x", "out"):
        arguments.rows_aligned(name)
    arguments.writable("out")
    arguments.may_be_output.add("x")  # only the last launch writes, and it does not read x
    arguments.check_device()
    top_k = arguments.tensors["topk_ids"].shape[1]
    layer = Layer(x, out, w13, w2, routing, top_k, activation, inf if limit is None else limit, output_scale)
    most_exact = _quantises_beyond(arguments, layer, quantize_input)
    if not tokens:
        return []
    # Both routes are announced, so that a manifest, and a warm-up, covers every number of tokens.
    for problem in (*layer.problems(False), *layer.problems(True)) if most_exact else ():
        announce(problem, arguments)
    plans = [
        choose(problem, arguments) for problem in layer.problems(most_exact is not None and layer.slots > most_exact)
    ]
    return (unsorted_launches if isinstance(plans[0], GateUpPlan) else sorted_launches)(arguments, layer, *plans)
