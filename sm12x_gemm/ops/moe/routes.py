"""The launches of an expert layer: two for a few tokens, and four, from a sort to a sum, for many."""

from typing import Any

import torch

from ...base.integers import align, ceil_div
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch
from ..matmul.operand import Operand
from ..matmul.tokens import Source, gathered_tokens, plain_tokens
from ..quantise.rows import QuantisedRows
from .layer import Layer
from .plan import CombinePlan, DownPlan, ExpertTilePlan, GateUpPlan, SortPlan

MAX_SORTING_BLOCKS = 32


def slots_fields(arguments: Arguments, layer: Layer) -> dict[str, Any]:
    """For the first half on a few tokens. It asks for the scratch that that fills."""
    arguments.scratch("hidden", (layer.slots, layer.w2.matrix.k), torch.bfloat16)
    fields = {"weight": layer.w13.fields, "routing": layer.routing, "x": layer.tokens[0], "hidden": "hidden"}
    return fields | {"x_stride": byte_strides(layer.x)[0], "count": layer.slots, "limit": layer.limit}


def down_fields(layer: Layer) -> dict[str, Any]:
    fields = {"weight": layer.w2.fields, "routing": layer.routing, "hidden": "hidden", "out": "out"}
    return fields | {
        "out_stride": byte_strides(layer.out)[0],
        "tokens": len(layer.x),
        "output_scale": layer.output_scale,
    }


def unsorted_launches(arguments: Arguments, layer: Layer, gate_up: GateUpPlan, down: DownPlan) -> list[Launch]:
    return [
        Launch(gate_up, gate_up.blocks(len(layer.x)), {"slots": slots_fields(arguments, layer)}),
        Launch(down, down.blocks(len(layer.x)), down_fields(layer)),
    ]


def _most_batches(layer: Layer, plan: ExpertTilePlan) -> int:
    return min(layer.slots, layer.experts + layer.slots // plan.block_m)


def _list_name(plan: ExpertTilePlan) -> str:
    return "gate_up" if plan.activation else "down"


def _sort(arguments: Arguments, layer: Layer, plan: SortPlan, tokens: Source, *halves: ExpertTilePlan) -> Launch:
    """It asks for the scratch that it fills, but for the tokens'."""
    slots_each = align(ceil_div(layer.slots, MAX_SORTING_BLOCKS), plan.threads)
    blocks = ceil_div(layer.slots, slots_each)
    fields: dict[str, Any] = {"slots": layer.slots, "slots_each": slots_each, "sorting_blocks": blocks}
    for name in ("row_of_slot", "token_of_row"):
        arguments.scratch(name, (layer.slots,), torch.int32)
        fields[name] = name
    for half in halves:
        name = _list_name(half)
        arguments.scratch(f"{name} batches", (_most_batches(layer, half), 4), torch.int32)
        arguments.scratch(f"{name} count", (1,), torch.int32)
        fields[name] = {"batches": f"{name} batches", "count": f"{name} count", "most_rows": half.block_m}
    if isinstance(tokens, QuantisedRows):
        fields["quantiser"] = tokens.quantiser_fields(layer.x, layer.tokens[0])
        blocks += ceil_div(len(layer.x) * plan.row_warps, plan.threads // 32)
    return Launch(plan, blocks, fields | {"routing": layer.routing})


def _half(
    arguments: Arguments, layer: Layer, plan: ExpertTilePlan, weight: Operand, source: Source, target: Source
) -> Launch:
    fields: dict[str, Any] = {
        "weight": weight.fields,
        "batches": f"{_list_name(plan)} batches",
        "batch_count": f"{_list_name(plan)} count",
        "read_once": 2 * layer.slots <= layer.routing["id_count"] * plan.block_m,
    }
    fields |= weight.tensor_maps(plan)
    if plan.activation:
        fields["tokens"] = gathered_tokens(source, "token_of_row")
    else:
        fields["tokens"] = plain_tokens(plan, source, min(plan.block_m, layer.slots))
    if isinstance(target, QuantisedRows):
        fields["results"] = {"rows": target.fields, "limit": layer.limit}
    else:
        fields["results"] = {"out": target[0], "stride": byte_strides(target[1])[0], "limit": layer.limit}
    grid = min(_most_batches(layer, plan) * ceil_div(plan.matrix.n, plan.block_n), arguments.sms * plan.blocks_per_sm)
    return Launch(plan, grid, fields | {"ahead": plan.ahead_fields(grid, arguments.gpu), "experts": layer.experts})


def _combine(layer: Layer) -> Launch:
    plan, pieces = CombinePlan(top_k=layer.top_k, x_type=layer.w2.matrix.x_type), layer.x.shape[1] // 8
    token_blocks = ceil_div(pieces, plan.threads)
    fields = {"routing": layer.routing, "row_of_slot": "row_of_slot", "rows": "rows", "out": "out"}
    sizes = {"out_stride": byte_strides(layer.out)[0], "pieces": pieces, "token_blocks": token_blocks}
    return Launch(plan, len(layer.x) * token_blocks, {**fields, **sizes, "output_scale": layer.output_scale})


def sorted_launches(
    arguments: Arguments, layer: Layer, gate_up: ExpertTilePlan, down: ExpertTilePlan, sort: SortPlan | None = None
) -> list[Launch]:
    (count, hidden_size), width = layer.x.shape, down.matrix.k
    tokens: Source
    hidden: Source
    if gate_up.tokens and down.tokens:
        tokens = QuantisedRows.in_scratch(arguments, "tokens", gate_up.tokens, count, hidden_size)
        hidden = QuantisedRows.in_scratch(arguments, "hidden", down.tokens, layer.slots, width)
    else:
        tokens, hidden = layer.tokens, ("hidden", arguments.scratch("hidden", (layer.slots, width), torch.bfloat16))
    rows = "rows", arguments.scratch("rows", (layer.slots, hidden_size), torch.bfloat16)
    return [
        _sort(arguments, layer, sort or SortPlan(top_k=layer.top_k), tokens, gate_up, down),
        _half(arguments, layer, gate_up, layer.w13, tokens, hidden),
        _half(arguments, layer, down, layer.w2, hidden, rows),
        _combine(layer),
    ]
