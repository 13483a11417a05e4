"""Checks the arguments of the logits calls and turns them into launches."""

from typing import Any

import torch
from torch import Tensor

from ...base.encoding import FP4, FP8
from ...base.formats import FLOAT_TYPES
from ...base.integers import ceil_div
from ...core.arguments import Arguments, byte_strides, map_strides
from ...core.launch import Launch, Mapped, choose
from ...core.operation import operation
from ...jit.driver import TensorMapShape
from .plan import KEYS, LogitsPlan
from .problem import (
    HEAD_COUNTS,
    HEAD_DIMS,
    MAX_ROWS,
    MAX_WORKERS,
    PAGE_SIZES,
    LogitsProblem,
    ScheduleProblem,
)

SFQ, SFK = "q's scales", "kv's scales"


def _check_queries(arguments: Arguments, dims: int, page: int = 0) -> tuple[LogitsProblem, Tensor]:
    """The problem, and q as [rows, heads, bytes]."""
    q = arguments.tensor("q", [FP8, FP4], dims)
    fp4, heads = q.dtype == FP4, q.shape[-2]
    head_dim, rows = q.shape[-1] * (2 if fp4 else 1), q.shape[:-2].numel()
    if heads not in HEAD_COUNTS or head_dim not in HEAD_DIMS:
        raise arguments.error(
            f"q has shape {tuple(q.shape)}, but must have 8 to 128 heads in steps of 8, each of 32, 64 or 128 values."
        )
    arguments.rows_aligned("q")
    if fp4:
        arguments.tensor(SFQ, [torch.int32])
        arguments.shape(SFQ, q.shape[:-1], "(a word for each head)")
        arguments.rows_contiguous(SFQ)
    elif arguments.tensors[SFQ] is not None:
        raise arguments.error(f"{SFQ} are given, but must be None for FP8: multiply them into weights.")
    for name in ("q", SFQ) if dims == 4 else ():
        x = arguments.tensors[name]
        if x is not None and min(x.shape[:2]) > 1 and x.stride(0) != x.shape[1] * x.stride(1):
            raise arguments.error(f"{name} has strides {x.stride()}, but its rows must be evenly spaced.")
    arguments.tensor("weights", [torch.float32], 2)
    arguments.shape("weights", (rows, heads), "(one for each row and head of q)")
    arguments.rows_contiguous("weights")
    out = arguments.tensor("out", [torch.float32, torch.bfloat16], 2)
    arguments.writable("out")
    problem = LogitsProblem(
        heads, head_dim, "e2m1" if fp4 else "e4m3", FLOAT_TYPES[out.dtype], page, q.shape[1] if page else 1
    )
    return problem, q.flatten(0, -3)


def _row_fields(arguments: Arguments, plan: LogitsPlan, q: Tensor) -> dict[str, Any]:
    """The kernel's fields that describe the query rows and the output, whatever the source of keys."""

    def row_stride(name: str) -> int:
        tensor = arguments.tensors[name]
        return 0 if tensor is None else byte_strides(tensor.flatten(0, -2))[0]

    query_stride, head_stride, _ = byte_strides(q)
    sizes, box = (q.shape[2], plan.heads, len(q)), (plan.row_bytes, plan.heads, plan.queries)
    return {
        "queries": Mapped("q", TensorMapShape(1, sizes, map_strides(head_stride, query_stride), box, plan.row_bytes)),
        "weights": "weights",
        "weights_stride": row_stride("weights"),
        "query_scales": SFQ,
        "query_scales_stride": row_stride(SFQ),
        "out": "out",
        "out_stride": row_stride("out"),
        "rows": arguments.tensors["out"].shape[0],
        "width": arguments.tensors["out"].shape[1],
    }


@operation(
    "mqa_logits", inputs=("q", SFQ, "kv", SFK, "weights", "cu_seq_len_k_start", "cu_seq_len_k_end"), outputs=("out",)
)
def ragged(arguments: Arguments, compressed: bool, clean: bool) -> list[Launch]:
    problem, q = _check_queries(arguments, 3)
    rows, width = arguments.tensors["out"].shape
    keys = arguments.tensor("kv", [q.dtype], 2)
    arguments.shape("kv", (len(keys), q.shape[2]), "(keys as long as q's heads)")
    arguments.rows_aligned("kv")
    scales = arguments.tensor(SFK, [torch.int32 if q.dtype == FP4 else torch.float32], 1, 2)
    arguments.shape(SFK, (len(keys), 1)[: scales.dim()], "(one for each key)")
    arguments.contiguous(SFK)
    arguments.rows_aligned(SFK, scales.flatten())
    for name in ("cu_seq_len_k_start", "cu_seq_len_k_end"):
        arguments.tensor(name, [torch.int32], 1)
        arguments.shape(name, (rows,), "(one for each row of q)")
        arguments.contiguous(name)
    arguments.check_device()
    if not rows or not width or not len(keys):
        return []

    plan: LogitsPlan = choose(problem, arguments)
    sms, blocks = arguments.sms, ceil_div(rows, plan.queries)
    # With few rows, blocks share a row's keys too. Each part pays for its start about as for two stages.
    stages = ceil_div(min(width, len(keys)), KEYS)
    parts = min(range(1, min(stages, sms) + 1), key=lambda n: ceil_div(blocks * n, sms) * (ceil_div(stages, n) + 2))
    key_strides, key_box = map_strides(byte_strides(keys)[0], 0), (plan.row_bytes, KEYS, 1)
    fields = _row_fields(arguments, plan, q) | {
        "keys": Mapped("kv", TensorMapShape(1, (q.shape[2], len(keys), 1), key_strides, key_box, plan.row_bytes)),
        "key_scales": Mapped(SFK, TensorMapShape(4, (len(keys), 1, 1), map_strides(0, 0), (KEYS, 1, 1), 0)),
        "starts": "cu_seq_len_k_start",
        "ends": "cu_seq_len_k_end",
        "table": None,
        "table_stride": 0,
        "schedule": None,
        "key_limit": len(keys),
        "next_n": 1,
        "parts": parts,
        "length_per_row": False,
        "compressed": compressed,
        "clean": clean,
    }
    return [Launch(plan, min(sms, blocks * parts), fields)]


def _check_lengths(arguments: Arguments) -> Tensor:
    lengths = arguments.tensor("context_lens", [torch.int32], 1, 2)
    arguments.contiguous("context_lens")
    arguments.limit("the number of entries in context_lens", lengths.numel(), MAX_ROWS)
    return lengths


@operation(
    "paged_mqa_logits",
    inputs=("q", SFQ, "kv_cache", "weights", "context_lens", "block_table", "schedule_meta"),
    outputs=("out",),
)
def paged(arguments: Arguments, clean: bool) -> list[Launch]:
    cache = arguments.tensor("kv_cache", [torch.uint8], 4)
    pages, page = cache.shape[:2]
    if page not in PAGE_SIZES:
        raise arguments.error(
            f"kv_cache has shape {tuple(cache.shape)}, but its page size must be one of {PAGE_SIZES}."
        )
    problem, q = _check_queries(arguments, 4, page)
    requests, key_bytes = len(arguments.tensors["q"]), q.shape[2]
    rows, width = arguments.tensors["out"].shape
    arguments.shape("kv_cache", (pages, page, 1, key_bytes + 4), "(keys as long as q's heads, and their scales)")
    if not cache[:1].is_contiguous():
        raise arguments.error(f"kv_cache has strides {cache.stride()}, but each of its pages must be contiguous.")
    arguments.rows_aligned("kv_cache", cache.flatten(1))
    lengths = _check_lengths(arguments)
    arguments.shape("context_lens", (requests, problem.next_n)[: lengths.dim()], "to match q")
    table = arguments.tensor("block_table", [torch.int32], 2)
    arguments.shape("block_table", (requests, table.shape[1]), "(a row for each request)")
    arguments.rows_contiguous("block_table")
    schedule = arguments.tensor("schedule_meta", [torch.int32], 2)
    arguments.shape("schedule_meta", (max(2, len(schedule)), 2), "as get_paged_mqa_logits_metadata gives it")
    arguments.limit("the number of workers in schedule_meta", len(schedule) - 1, MAX_WORKERS)
    arguments.contiguous("schedule_meta")
    arguments.check_device()
    if not rows or not width:
        return []
    if not pages:
        raise arguments.error(f"kv_cache has shape {tuple(cache.shape)}, but must have at least one page.")

    plan: LogitsPlan = choose(problem, arguments)
    workers, page_stride = len(schedule) - 1, byte_strides(cache)[0]
    key_strides, key_box = map_strides(key_bytes, page_stride), (plan.row_bytes, page, 1)
    scale_shape = TensorMapShape(4, (page, 1, pages), map_strides(0, page_stride), (page, 1, 1), 0)
    fields = _row_fields(arguments, plan, q) | {
        "keys": Mapped("kv_cache", TensorMapShape(1, (key_bytes, page, pages), key_strides, key_box, plan.row_bytes)),
        "key_scales": Mapped("kv_cache", scale_shape, page * key_bytes),
        "starts": None,
        "ends": "context_lens",
        "table": "block_table",
        "table_stride": table.stride(0),
        "schedule": "schedule_meta",
        "key_limit": min(width, table.shape[1] * page),
        "next_n": problem.next_n,
        "parts": workers,
        "length_per_row": lengths.dim() == 2,
        "compressed": False,
        "clean": clean,
    }
    grid = min(arguments.sms, workers * ceil_div(problem.next_n, plan.queries))
    return [Launch(plan, grid, fields)]


@operation("paged_mqa_logits_metadata", inputs=("context_lens",), outputs=("schedule",))
def schedule(arguments: Arguments) -> list[Launch]:
    lengths = _check_lengths(arguments)
    plan = choose(ScheduleProblem(), arguments)
    fields = {
        "lengths": "context_lens",
        "schedule": "schedule",
        "requests": len(lengths),
        "lengths_each": lengths.shape[1:].numel(),
        "workers": len(arguments.tensors["schedule"]) - 1,
    }
    return [Launch(plan, 1, fields)]
