"""The checks and launches of both attention calls."""

import math
from typing import Any

import torch

from ...base.environment import environment
from ...base.integers import ceil_div
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.operation import operation
from .caches import NO_CACHE, Cache, Names, checked_cache
from .plan import MERGE_BLOCKS_PER_SM, AttentionPlan, MergePlan, splits_for
from .problem import VALUE_DIM, AttentionProblem

_FIRST = Names("k_cache", "indices", "topk_length")
_SECOND = Names("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
_UNPAGED = Names("kv", "indices", "topk_length")


def _row_strides(arguments: Arguments, name: str) -> dict[str, int]:
    request, *query, head, _ = byte_strides(arguments.tensors[name])
    return {f"{name}_request": request, f"{name}_query": query[0] if query else 0, f"{name}_head": head}


def _results(arguments: Arguments, queries: int, unit: float) -> dict[str, Any]:
    q, sink = arguments.tensors["q"], arguments.tensors["attn_sink"]
    if sink is not None:
        arguments.tensor("attn_sink", [torch.float32])
        arguments.shape("attn_sink", (q.shape[-2],), "(one for each head of q)")
    arguments.tensor("out", [torch.bfloat16])
    arguments.shape("out", (*q.shape[:-1], VALUE_DIM), "(a value for each row and head of q)")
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


def _launches(
    arguments: Arguments, caches: list[Cache], queries: int, scale: float, unit: float, invariant: bool
) -> list[Launch]:
    q = arguments.tensors["q"]
    rows, (heads, dim) = len(q) * queries, q.shape[-2:]
    arguments.rows_aligned("q")
    results = _results(arguments, queries, unit)
    arguments.check_device()
    if not rows:
        return []

    width, alignment = sum(cache.width for cache in caches), min(cache.alignment for cache in caches)
    invariant = invariant or environment().batch_invariant
    problem = AttentionProblem(rows, heads, caches[0].layout, dim, width, alignment, invariant)
    plan: AttentionPlan = choose(problem, arguments)
    splits, head_blocks = splits_for(problem, plan, arguments.gpu), ceil_div(heads, plan.heads)
    units, sms = rows * splits * head_blocks, arguments.sms
    scratch = {name: name if splits > 1 else None for name in ("split_softmax", "split_sums")}
    fields = {
        "first": caches[0].fields,
        "second": caches[1].fields if len(caches) > 1 else NO_CACHE,
        "results": results,
        "q": "q",
        **_row_strides(arguments, "q"),
        **scratch,
        "units": units,
        "head_blocks": head_blocks,
        "splits": splits,
        "scale": scale,
    }

    def grid(blocks: int) -> int:
        return min(blocks, sms) if arguments.is_capped else blocks

    if splits == 1:
        return [Launch(plan, grid(units), fields)]
    arguments.scratch("split_softmax", (rows, heads, splits, 4), torch.float32)
    arguments.scratch("split_sums", (rows, heads, splits, VALUE_DIM), torch.float32)
    merge = MergePlan()
    ways = 1 << (ceil_div(splits, merge.splits_per_lane) - 1).bit_length()
    lanes = rows * heads * ways * VALUE_DIM // 4
    merge_fields = {"results": results, **scratch, "lanes": lanes, "splits": splits, "ways": ways}
    return [
        Launch(plan, grid(units), fields),
        Launch(merge, grid(min(lanes // merge.threads, MERGE_BLOCKS_PER_SM * sms)), merge_fields),
    ]


@operation("paged_attention", inputs=("q", *_FIRST, *_SECOND, "attn_sink"), outputs=("out", "lse"))
def paged(arguments: Arguments, scale: float, invariant: bool, kv_format: str | None) -> list[Launch]:
    requests, queries, _, dim = arguments.tensors["q"].shape
    caches = [checked_cache(arguments, _FIRST, True, requests, queries, dim, kv_format)]
    if given := [name for name in _SECOND if arguments.tensors[name] is not None]:
        for name in _SECOND[:2]:
            if name not in given:
                raise arguments.error(f"{name} is None, but must be given with {given[0]}.")
        caches.append(checked_cache(arguments, _SECOND, True, requests, queries, dim, kv_format))
        if caches[1].layout != caches[0].layout:
            raise arguments.error(
                f"extra_k_cache has the {caches[1].layout} layout, but must have k_cache's, {caches[0].layout}."
            )
    return _launches(arguments, caches, queries, scale, math.log(2), invariant)


@operation("unpaged_attention", inputs=("q", *_UNPAGED, "attn_sink"), outputs=("out", "max_logits", "lse"))
def unpaged(arguments: Arguments, scale: float, base_two: bool) -> list[Launch]:
    rows, _, dim = arguments.tensors["q"].shape
    cache = checked_cache(arguments, _UNPAGED, False, rows, 1, dim)
    return _launches(arguments, [cache], 1, scale, 1.0 if base_two else math.log(2), False)
