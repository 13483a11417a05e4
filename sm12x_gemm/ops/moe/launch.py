"""Checks the arguments of `moe` and turns them into launches: two for a few tokens, and four for many."""

from math import inf
from typing import Any

import torch

from ...base.encoding import FLOATS
from ...base.environment import environment
from ...base.formats import FLOAT_TYPES, float_code
from ...base.integers import ceil_div
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.operation import operation
from ..matmul.nvfp4 import check_takes_nvfp4_tokens
from ..matmul.operand import Operand, check_weight
from ..matmul.tokens import with_aligned_rows
from .layer import W2, W13, Layer
from .nvfp4 import quantised_launches
from .plan import DownPlan, ExpertTilePlan, GateUpPlan
from .problem import MAX_EXPERTS, MAX_SIDE, MAX_TOP_K, Activation, MoeProblem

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


def _unsorted_launches(layer: Layer, gate_up: GateUpPlan, down: DownPlan) -> list[Launch]:
    tokens, shared = len(layer.x), {"routing": layer.routing, "hidden": "hidden"}
    first = {"weight": layer.w13.fields, "x": "x", "x_stride": byte_strides(layer.x)[0], "slots": layer.slots}
    second = {"weight": layer.w2.fields, "out": "out", "out_stride": byte_strides(layer.out)[0], "tokens": tokens}
    return [
        Launch(
            gate_up, layer.slots * gate_up.matrix.n // (16 * gate_up.tiles), shared | first | {"limit": layer.limit}
        ),
        Launch(down, down.blocks(tokens), shared | second | {"output_scale": layer.output_scale}),
    ]


def _sorted_launches(arguments: Arguments, layer: Layer, gate_up: ExpertTilePlan, down: ExpertTilePlan) -> list[Launch]:
    hidden_size, width, batch_rows = layer.x.shape[1], down.matrix.k, min(gate_up.block_m, down.block_m)
    sorting = {name: name for name in ("token_of_row", "batches", "batch_count")}

    def tile_launch(
        plan: ExpertTilePlan, weight: Operand, halves: tuple[slice, slice], fields: dict[str, Any]
    ) -> Launch:
        first, second = (weight.tensor_map(plan.block_n // 2, plan.stage_k, rows) for rows in halves)
        fields |= sorting | {"first_half": first, "second_half": second, "weight": weight.fields, "limit": layer.limit}
        tiles = layer.most_batches(batch_rows) * ceil_div(plan.matrix.n, plan.block_n)
        return Launch(plan, min(tiles, arguments.sms * plan.blocks_per_sm), fields)

    interleaved = gate_up.activation == "swigluoai"
    return [
        layer.sort(arguments, batch_rows),
        tile_launch(
            gate_up,
            layer.w13,
            (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(width), slice(width, None)),
            {"x": "x", "x_stride": byte_strides(layer.x)[0], "out": "hidden", "out_stride": 2 * width},
        ),
        tile_launch(
            down,
            layer.w2,
            (slice(None), slice(None)),
            {"x": "hidden", "x_stride": 2 * width, "out": "rows", "out_stride": 2 * hidden_size},
        ),
        layer.combine(),
    ]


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
    quantize_input: bool,
) -> list[Launch]:
    x = arguments.tensor("x", [torch.bfloat16, torch.float16], 2)
    (tokens, hidden_size), x_type = x.shape, FLOAT_TYPES[x.dtype]
    w13 = check_weight(arguments, W13, w13_format, 3, x_type, parts=2)
    w2 = check_weight(arguments, W2, w2_format, 3, x_type)
    experts, width = len(w13.values), w2.matrix.k
    first, second = ((len(each.values), each.matrix.n, each.matrix.k) for each in (w13, w2))
    if (first, second) != ((experts, 2 * width, hidden_size), (experts, hidden_size, width)):
        raise arguments.error(
            f"w13 holds {first} values and w2 {second}, but for x of shape {tuple(x.shape)} they must hold "
            f"(experts, 2 * width, {hidden_size}) and (experts, {hidden_size}, width)."
        )
    if any(side % 32 or not 32 <= side <= MAX_SIDE for side in (hidden_size, width)):
        raise arguments.error(
            f"w2 holds {second} values, but the hidden size and the width must be multiples of 32, up to {MAX_SIDE}."
        )
    if not 1 <= experts <= MAX_EXPERTS:
        raise arguments.error(f"w13 holds {experts} experts, but must hold 1 to {MAX_EXPERTS}.")
    if quantize_input:
        check_takes_nvfp4_tokens(arguments, W13, w13)
        check_takes_nvfp4_tokens(arguments, W2, w2)
    routing = _check_routing(arguments, tokens, experts)
    out = arguments.tensor("out", [x.dtype], 2)
    arguments.shape("out", x.shape, "as x has")
    for name in ("x", "out"):
        arguments.rows_aligned(name)
    arguments.writable("out")
    arguments.may_be_output.add("x")  # only the last launch writes, and it does not read x
    arguments.check_device()
    if not tokens:
        return []

    top_k, invariant = arguments.tensors["topk_ids"].shape[1], environment().batch_invariant
    layer = Layer(x, out, w13, w2, routing, top_k, inf if limit is None else limit, output_scale)
    if quantize_input:
        return quantised_launches(arguments, layer, activation)
    gate_up, down = (
        choose(MoeProblem(tokens, experts, top_k, each.matrix, kind, each.whole_scales, invariant), arguments)
        for each, kind in ((w13, activation), (w2, None))
    )
    arguments.scratch("hidden", (layer.slots, width), x.dtype)
    if isinstance(gate_up, GateUpPlan):
        return _unsorted_launches(layer, gate_up, down)
    return _sorted_launches(arguments, layer, gate_up, down)
