"""The checks and launches of the attention calls."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...base.environment import environment
from ...base.integers import ceil_div
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.operation import operation
from .caches import NO_CACHE, NO_TABLE, Cache, Names, checked_cache, checked_table
from .plan import MERGE_BLOCKS_PER_SM, SPLITS_PER_LANE, AttentionPlan, MergePlan, ProjectPlan, splits_for
from .problem import VALUE_DIM, AttentionProblem

_FIRST = Names("k_cache", "indices", "topk_length")
_SECOND = Names("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
_UNPAGED = Names("kv", "indices", "topk_length")
_NO_TAILS = {"tails": None, "tails_request": 0, "tails_head": 0}


def _row_strides(arguments: Arguments, name: str) -> dict[str, int]:
    request, *query, head, _ = byte_strides(arguments.tensors[name])
    return {f"{name}_request": request, f"{name}_query": query[0] if query else 0, f"{name}_head": head}


def _results(arguments: Arguments, queries: int, unit: float, outputs: int = VALUE_DIM) -> dict[str, Any]:
    q, sink = arguments.tensors["q"], arguments.tensors.get("attn_sink")
    if sink is not None:
        arguments.tensor("attn_sink", [torch.float32])
        arguments.shape("attn_sink", (q.shape[-2],), "(one for each head of q)")
    arguments.tensor("out", [torch.bfloat16])
    arguments.shape("out", (*q.shape[:-1], outputs), "(a value for each row and head of q)")
    arguments.rows_aligned("out")
    arguments.writable("out")
    return {
        "out": "out",
        "lse": "lse",
        "max_logits": "max_logits" if "max_logits" in arguments.tensors else None,
        "sink": None if sink is None else "attn_sink",
        **_row_strides(arguments, "out"),
        "sink_stride": 0 if sink is None else sink.stride(0),
        "queries": queries,
        "heads": q.shape[-2],
        "unit": unit,
    }


def _problem(q: torch.Tensor, dim: int, caches: list[Cache], invariant: bool = False) -> AttentionProblem:
    width, alignment = sum(cache.width for cache in caches), min(cache.alignment for cache in caches)
    rows, invariant = math.prod(q.shape[:-2]), invariant or environment().batch_invariant
    return AttentionProblem(rows, q.shape[-2], caches[0].layout, dim, width, alignment, invariant)


def _grid(arguments: Arguments, units: int, cluster: int = 1) -> int:
    return cluster * (min(units, max(1, arguments.sms // cluster)) if arguments.is_capped else units)


def _merge(arguments: Arguments, problem: AttentionProblem, shared: dict[str, Any]) -> Launch:
    """The launch that joins the splits. `shared` has the fields that it has in common with the attention's."""
    ways = 1 << (ceil_div(shared["splits"], SPLITS_PER_LANE) - 1).bit_length()
    if not problem.outputs:
        merge, lanes = MergePlan(), problem.m * problem.heads * ways * VALUE_DIM // 4
        blocks = min(lanes // merge.threads, MERGE_BLOCKS_PER_SM * arguments.sms)
        return Launch(merge, _grid(arguments, blocks), shared | {"lanes": lanes, "ways": ways})
    project = ProjectPlan(outputs=problem.outputs)
    units = ceil_div(problem.m * ways, project.columns) * problem.heads
    head, row, _ = byte_strides(arguments.tensors["value_weight"])
    own = {"weight": "value_weight", "weight_head": head, "weight_row": row, "units": units, "rows": problem.m}
    return Launch(project, _grid(arguments, units, project.cluster), shared | own | {"ways": ways})


def _launches(
    arguments: Arguments,
    problem: AttentionProblem,
    caches: list[Cache],
    results: dict[str, Any],
    scale: float,
    **more: Any,
) -> list[Launch]:
    """`more` has the fields that only logical indices need."""
    arguments.rows_aligned("q")
    arguments.check_device()
    if not problem.m:
        return []

    plan: AttentionPlan = choose(problem, arguments)
    splits, head_blocks = splits_for(problem, plan, arguments.gpu), ceil_div(problem.heads, plan.heads)
    units, is_merged = problem.m * splits * head_blocks, splits > 1 or problem.outputs > 0
    scratch = {name: name if is_merged else None for name in ("split_softmax", "split_sums")}
    shared = {"results": results, **scratch, "splits": splits}
    fields = {
        "first": caches[0].fields,
        "second": caches[1].fields if len(caches) > 1 else NO_CACHE,
        "q": "q",
        **_row_strides(arguments, "q"),
        "units": units,
        "head_blocks": head_blocks,
        "scale": scale,
        "table": NO_TABLE,
        **_NO_TAILS,
    }
    attention = Launch(plan, _grid(arguments, units), shared | fields | more)
    if not is_merged:
        return [attention]
    arguments.scratch("split_softmax", (problem.m, problem.heads, splits, 4), torch.float32)
    arguments.scratch("split_sums", (problem.m, problem.heads, splits, VALUE_DIM), torch.float32)
    return [attention, _merge(arguments, problem, shared)]


@operation("paged_attention", inputs=("q", *_FIRST, *_SECOND, "attn_sink"), outputs=("out", "lse"))
def paged(arguments: Arguments, scale: float, invariant: bool, kv_format: str | None) -> list[Launch]:
    q = arguments.tensors["q"]
    requests, queries, _, dim = q.shape
    caches = [checked_cache(arguments, _FIRST, True, (requests, queries), dim, kv_format)]
    if given := [name for name in _SECOND if arguments.tensors[name] is not None]:
        for name in _SECOND[:2]:
            if name not in given:
                raise arguments.error(f"{name} is None, but must be given with {given[0]}.")
        caches.append(checked_cache(arguments, _SECOND, True, (requests, queries), dim, kv_format))
        if caches[1].layout != caches[0].layout:
            raise arguments.error(
                f"extra_k_cache has the {caches[1].layout} layout, but must have k_cache's, {caches[0].layout}."
            )
    results = _results(arguments, queries, math.log(2))
    return _launches(arguments, _problem(q, dim, caches, invariant), caches, results, scale)


@operation("unpaged_attention", inputs=("q", *_UNPAGED, "attn_sink"), outputs=("out", "max_logits", "lse"))
def unpaged(arguments: Arguments, scale: float, base_two: bool) -> list[Launch]:
    q = arguments.tensors["q"]
    caches = [checked_cache(arguments, _UNPAGED, False, (len(q), 1), q.shape[-1])]
    results = _results(arguments, 1, 1.0 if base_two else math.log(2))
    return _launches(arguments, _problem(q, q.shape[-1], caches), caches, results, scale)


def _tails(arguments: Arguments) -> dict[str, Any]:
    q, rope = arguments.tensors["q"], arguments.tensor("q_rope", [torch.bfloat16])
    arguments.shape("q", (*q.shape[:2], VALUE_DIM), "when q_rope has the rotary part")
    arguments.shape("q_rope", (*q.shape[:2], 64), "(the rotary part for each row and head of q)")
    arguments.rows_aligned("q_rope")
    request, head, _ = byte_strides(rope)
    return {"tails": "q_rope", "tails_request": request, "tails_head": head}


def _outputs(arguments: Arguments, heads: int) -> int:
    outputs = arguments.tensors["value_weight"].shape[1]
    arguments.shape("value_weight", (heads, outputs, VALUE_DIM), "(a matrix for each head of q)")
    arguments.rows_aligned("value_weight")
    return outputs


@operation(
    "logical_attention",
    inputs=("q", "q_rope", "k_cache", "indices", "block_table", "request_ids", "value_weight"),
    outputs=("out",),
)
def logical(arguments: Arguments, scale: float, kv_format: str | None) -> list[Launch]:
    q, has_rope = arguments.tensors["q"], arguments.tensors["q_rope"] is not None
    rows, heads, dim = len(q), q.shape[1], VALUE_DIM + 64 * has_rope
    tails = _tails(arguments) if has_rope else _NO_TAILS
    caches = [checked_cache(arguments, Names("k_cache", "indices"), True, (rows,), dim, kv_format)]
    table = checked_table(arguments, rows)
    outputs = 0 if arguments.tensors["value_weight"] is None else _outputs(arguments, heads)
    results = _results(arguments, 1, 1.0, outputs or VALUE_DIM)
    arguments.scratch("lse", (rows, heads), torch.float32)  # the kernels write it, and this call has no use for it
    problem = replace(_problem(q, dim, caches), logical=True, outputs=outputs)
    return _launches(arguments, problem, caches, results, scale, table=table, **tails)
