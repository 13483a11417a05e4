"""The public calls of sparse MLA attention. All but sparse_mla have FlashMLA's signatures."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.encoding import require
from ...base.scalars import at_most, finite
from ...core.arguments import refuse_unsupported
from . import launch
from .problem import DIMS, KEY_FORMATS, MAX_HEADS, MAX_ROWS, OUTPUTS, VALUE_DIM


@dataclass
class FlashMLASchedMeta:
    """Stands in for FlashMLA's schedule. The kernels need none, so one object serves any calls and stays empty."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Returns the `tile_scheduler_metadata` and `num_splits` for flash_mla_with_kvcache. Any arguments are ignored."""
    return FlashMLASchedMeta(), None


def _check_query(call: str, q: Tensor, dims: int) -> None:
    require(call, "q", q, (torch.bfloat16,), (dims,))
    if q.shape[-1] not in DIMS:
        raise ValueError(f"{call}: q has shape {tuple(q.shape)}, but its last dimension must be 512 or 576.")
    if not 1 <= q.shape[-2] <= MAX_HEADS:
        raise ValueError(f"{call}: q has shape {tuple(q.shape)}, but must have 1 to {MAX_HEADS} heads.")
    at_most(call, "the number of rows in q", q.shape[0] * (q.shape[1] if dims == 4 else 1), MAX_ROWS)


def _output(call: str, q: Tensor, dims: int, value_name: str, value_dim: int, out: Tensor | None) -> Tensor:
    _check_query(call, q, dims)
    if value_dim != VALUE_DIM:
        raise ValueError(f"{call}: {value_name} is {value_dim!r}, but must be {VALUE_DIM}.")
    return q.new_empty((*q.shape[:-1], VALUE_DIM)) if out is None else out


def _check_format(call: str, kv_format: str | None) -> None:
    if kv_format is not None and not (isinstance(kv_format, str) and kv_format in KEY_FORMATS):
        raise NotImplementedError(f"{call}: kv_format is {kv_format!r}, but must be None or one of {[*KEY_FORMATS]}.")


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
    """Attention of each row over the keys that its indices name in a paged cache, for decode and for prefill.

    All heads share the keys, and a value is the first 512 elements of its key.

    Args:
        q: bfloat16 [B, S, H, D], with 1 to 128 heads. D is 576 or 512.
        k_cache: [pages, P, 1, 656] bytes for D = 576, [pages, P, 1, 584 or 528] bytes for D = 512, or bfloat16
            [pages, P, 1, D]. Bytes are uint8, int8 or float8_e4m3fn. Any page size P and page stride will do.
        block_table, cache_seqlens, tile_scheduler_metadata, num_splits, use_legacy: Ignored.
        head_dim_v: 512.
        softmax_scale: Multiplies the dot products. The default is D ** -0.5.
        causal: Must be False. The indices say what a row sees.
        is_fp8_kvcache: True unless the cache is bfloat16.
        indices: int32 [B, S, K]. Index i is row i % P of page i // P. One outside the cache, such as -1, is skipped.
        attn_sink: float32 [H]. exp(sink) joins each head's softmax as a key with the value 0.
        extra_k_cache, extra_indices_in_kvcache: A second cache of the same layout, with its own P and K. The keys of
            both share one softmax.
        topk_length, extra_topk_length: int32 [B]. Only this many indices count in each of a request's S rows.
        out: bfloat16 [B, S, H, 512] to write into.
        enable_batch_invariant: A row's bits then depend on no other row. This is slow with few rows.
        kv_format: The layout of a cache of bytes. 528 bytes need it: "V32_NO_ROPE" has four float32 scales
            (GLM-5.3-Flash), and "V41" has 16 in UE8M0 (DeepSeek V4.1). 656 bytes are "V32", and 584 are "V4".
        descale_q, descale_k, heads_per_group: SGLang's keywords, taken at their defaults.

    Returns:
        `out`, and float32 `lse` [B, H, S]: the natural logarithm of the sum of exp(score), without the sink. A row with
        no keys gives zeros and an `lse` of +inf.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or `out` overlaps one.
        NotImplementedError: There are no indices, or the cache's layout is another or is not named.
    """
    call = "flash_mla_with_kvcache"
    if indices is None:
        raise NotImplementedError(f"{call}: indices is None, but must be given. Dense attention is not supported.")
    refuse_unsupported(
        call, causal=bool(causal), descale_q=descale_q, descale_k=descale_k, heads_per_group=heads_per_group or None
    )
    out = _output(call, q, 4, "head_dim_v", head_dim_v, out)
    _check_format(call, kv_format)
    if isinstance(k_cache, Tensor) and bool(is_fp8_kvcache) != (k_cache.element_size() == 1):
        raise ValueError(
            f"{call}: is_fp8_kvcache is {is_fp8_kvcache!r} and k_cache is {k_cache.dtype}, but it must be True for a "
            "cache of bytes and False for one of bfloat16."
        )
    default_scale = 576**-0.5 if q.shape[-1] == 576 else 512**-0.5  # constants, even where D is a symbol
    scale = default_scale if softmax_scale is None else finite(call, "softmax_scale", softmax_scale)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    inputs = [q, k_cache, indices, topk_length, extra_k_cache, extra_indices_in_kvcache, extra_topk_length, attn_sink]
    launch.paged(call, inputs, [out, lse], (scale, bool(enable_batch_invariant), kv_format))
    return out, lse.transpose(1, 2)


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
    """The attention of flash_mla_with_kvcache, over one plain tensor of keys.

    Args:
        q: bfloat16 [M, H, D], with 1 to 128 heads. D is 576 or 512.
        kv: bfloat16 [N, 1, D].
        indices: int32 [M, 1, K]. One below 0, or from N up, is skipped.
        sm_scale: Multiplies the dot products.
        d_v: 512.
        attn_sink: float32 [H]. exp(sink) joins each head's softmax as a key with the value 0.
        topk_length: int32 [M]. Only this many of a row's indices count.
        out: bfloat16 [M, H, 512] to write into.
        use_legacy: SGLang's keyword. If True, `max_logits` and `lse` are in base 2, as they are there.

    Returns:
        `out`, `max_logits` and `lse`. The last two are float32 [M, H]: the largest score, and the natural logarithm of
        the sum of exp(score), both without the sink. A row with no keys gives zeros, -inf and +inf.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or `out` overlaps one.
    """
    call = "flash_mla_sparse_fwd"
    out, scale = _output(call, q, 3, "d_v", d_v, out), finite(call, "sm_scale", sm_scale)
    max_logits, lse = (q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(2))
    launch.unpaged(call, [q, kv, indices, topk_length, attn_sink], [out, max_logits, lse], (scale, bool(use_legacy)))
    return out, max_logits, lse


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
    """The attention of flash_mla_with_kvcache on what a model has at hand, with no launch before or after it.

    Args:
        q: bfloat16 [M, H, D], with 1 to 128 heads. D is 576 or 512.
        k_cache, kv_format: A paged cache [pages, P, 1, ...] and its layout, as in flash_mla_with_kvcache.
        indices: int32 [M, K], such as indexer_topk gives: positions in the row's request. Position i is row i % P of
            page block_table[request, i // P]. One that leads outside the table or the cache, such as -1, is skipped.
        block_table: int32 [requests, pages a request].
        request_ids: int32 [M]. A row whose request is not in the table has no keys.
        softmax_scale: Multiplies the dot products.
        q_rope: bfloat16 [M, H, 64], the last 64 of 576 dimensions. `q` then has the first 512.
        value_weight: bfloat16 [H, V, 512], where V is 128 or 256. Each head's result is rounded to bfloat16 and
            multiplied by its matrix. This is for decode steps: with hundreds of rows a separate product is faster.
        out: bfloat16 [M, H, 512], or [M, H, V] with `value_weight`, to write into.

    Returns:
        `out`. A row with no keys gives zeros.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or `out` overlaps one.
        NotImplementedError: The cache's layout is another or is not named.
    """
    call = "sparse_mla"
    _check_query(call, q, 3)
    _check_format(call, kv_format)
    if q_rope is None and q.shape[-1] > VALUE_DIM:
        q, q_rope = q[..., :VALUE_DIM], q[..., VALUE_DIM:]
    if value_weight is not None:
        require(call, "value_weight", value_weight, (torch.bfloat16,), (3,))
        if value_weight.shape[1] not in OUTPUTS:
            raise ValueError(
                f"{call}: value_weight has shape {tuple(value_weight.shape)}, but must have 128 or 256 rows a head."
            )
    if out is None:
        out = q.new_empty((q.shape[0], q.shape[1], VALUE_DIM if value_weight is None else value_weight.shape[1]))
    inputs = [q, q_rope, k_cache, indices, block_table, request_ids, value_weight]
    launch.logical(call, inputs, [out], (finite(call, "softmax_scale", softmax_scale), kv_format))
    return out
