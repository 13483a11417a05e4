"""Sparse MLA attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.encoding import FP8

VALUE_DIM = 512
# A paged cache, its indices [rows, K] and its lengths [rows] or None.
Source = tuple[Tensor, Tensor, Tensor | None]


def cache_parts(cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of an FP8 cache's bytes, each [pages, P, bytes]: the e4m3 values, their scales, and the bfloat16 rest."""
    data = cache.view(torch.uint8)[:, :, 0]
    pages, rows, width = data.shape
    if width in (656, 528):
        return data[..., :512], data[..., 512:528], data[..., 528:]
    page = data.view(pages, rows * width)
    keys = page[:, : rows * 576].unflatten(1, (rows, 576))
    return keys[..., :448], page[:, rows * 576 :].unflatten(1, (rows, 8))[..., :7], keys[..., 448:]


def read_keys(cache: Tensor, slots: Tensor, kv_format: str | None = None) -> Tensor:
    """The keys in these slots of a paged cache, in float64. `kv_format` tells the two layouts of 528 bytes apart."""
    page, row = slots // cache.shape[1], slots % cache.shape[1]
    if cache.dtype == torch.bfloat16:
        return cache[page, row, 0].double()
    values, scales, rest = (part[page, row].contiguous() for part in cache_parts(cache))
    if cache.shape[-1] == 528 and kv_format not in ("V32_NO_ROPE", "V41"):
        raise NotImplementedError(
            f'kv_format is {kv_format!r}, but must be "V32_NO_ROPE" or "V41" for 528 bytes a key.'
        )
    is_ue8m0 = cache.shape[-1] == 584 or kv_format == "V41"
    scales = scales.view(torch.float8_e8m0fnu if is_ue8m0 else torch.float32).double()
    scaled = values.view(FP8).double().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
    rotary = [rest.view(torch.bfloat16).double()] if rest.shape[-1] else []
    return torch.cat([scaled.flatten(-2), *rotary], -1)


def keys_of_row(sources: Sequence[Source], row: int, dim: int, kv_format: str | None = None) -> Tensor:
    """The keys that count for one row, in float64."""
    found = [sources[0][0].new_empty((0, dim), dtype=torch.float64)]
    for cache, indices, lengths in sources:
        slots = indices[row, : None if lengths is None else max(0, int(lengths[row]))].long()
        if len(slots := slots[(slots >= 0) & (slots < cache.shape[0] * cache.shape[1])]):
            found.append(read_keys(cache, slots, kv_format))
    return torch.cat(found)


def softmax_of_row(q: Tensor, keys: Tensor, scale: float, sink: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities [heads, keys] of one row's queries [heads, D], with each head's largest score and lse."""
    scores = q.double() @ keys.T * scale
    if not len(keys):
        return scores, scores.new_full((len(q),), -math.inf), scores.new_full((len(q),), math.inf)
    lse = scores.logsumexp(-1)
    total = lse if sink is None else torch.logaddexp(lse, sink.double())
    return (scores - total[:, None]).exp(), scores.amax(-1), lse


def _attend(
    q: Tensor, sources: Sequence[Source], scale: float, sink: Tensor | None, kv_format: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    out = q.new_empty((*q.shape[:2], VALUE_DIM), dtype=torch.float64)
    max_logits, lse = (q.new_empty(q.shape[:2], dtype=torch.float32) for _ in range(2))
    for row, queries in enumerate(q):
        keys = keys_of_row(sources, row, q.shape[-1], kv_format)
        probabilities, max_logits[row], lse[row] = softmax_of_row(queries, keys, scale, sink)
        out[row] = probabilities @ keys[:, :VALUE_DIM]
    return out, max_logits, lse


def by_row(cache: Tensor, indices: Tensor, lengths: Tensor | None) -> Source:
    """From indices [B, S, K] and lengths [B] to one of each for every row."""
    return cache, indices.flatten(0, 1), None if lengths is None else lengths.repeat_interleave(indices.shape[1])


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[None, None]:
    """There is no schedule."""
    return None, None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    descale_q: None = None,
    descale_k: None = None,
    kv_format: str | None = None,
    use_legacy: bool = False,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """Each row's attention over the keys that it names in one or two paged caches, and its lse."""
    if indices is None:
        raise NotImplementedError("flash_mla_with_kvcache: indices is None, but must be given.")
    sources = [by_row(k_cache, indices, topk_length)]
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        sources.append(by_row(extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    exact, _, lse = _attend(q.flatten(0, 1), sources, scale, attn_sink, kv_format)
    exact = exact.view(*q.shape[:3], VALUE_DIM)
    return exact.bfloat16() if out is None else out.copy_(exact), lse.view(q.shape[:3]).transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's attention over the keys that it names, its largest score and its lse."""
    exact, max_logits, lse = _attend(q, [by_row(kv[:, None], indices, topk_length)], sm_scale, attn_sink)
    unit = math.log(2) if use_legacy else 1
    return exact.bfloat16() if out is None else out.copy_(exact), max_logits / unit, lse / unit


def slots_of(cache: Tensor, indices: Tensor, block_table: Tensor, request_ids: Tensor) -> Tensor:
    """From positions [M, K] in each row's request to slots. What the table does not hold gets a negative one."""
    size, (height, width) = max(1, cache.shape[1]), block_table.shape
    table = torch.nn.functional.pad(block_table.long(), (1, 1, 1, 1), value=-1)
    positions = indices.long()
    pages = table[request_ids.long().clamp(-1, height)[:, None] + 1, (positions // size).clamp(-1, width) + 1]
    return pages * size + positions % size


def sparse_mla(
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    block_table: Tensor,
    request_ids: Tensor,
    softmax_scale: float,
    *,
    q_rope: Tensor | None = None,
    value_weight: Tensor | None = None,
    kv_format: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each row's attention over the keys at these positions in its request, times each head's weight if given."""
    whole = q if q_rope is None else torch.cat([q, q_rope], -1)
    source = k_cache, slots_of(k_cache, indices, block_table, request_ids), None
    exact, _, _ = _attend(whole, [source], softmax_scale, None, kv_format)
    if value_weight is not None:
        exact = torch.einsum("mhd,hvd->mhv", exact, value_weight.double())
    return exact.bfloat16() if out is None else out.copy_(exact)
