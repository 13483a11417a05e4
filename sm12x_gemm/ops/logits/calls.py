"""The MQA logits calls, in each form that DeepGEMM's versions gave them."""

from typing import Any

import torch
from torch import Tensor

from ...base.encoding import FP4, FP8, require
from ...base.integers import align
from ...base.names import named
from ...base.scalars import at_most
from ...core.arguments import pair
from . import launch
from .problem import MAX_KEYS, MAX_NEXT_N, MAX_ROWS, MAX_WORKERS, PAGE_SIZES
from .signatures import Paged, Queries, Ragged

ROW_ALIGNMENT = 256  # top-k kernels read rows in whole vectors


def _name_extras(call: str, extras: tuple[Any, ...], names: tuple[str, ...], keywords: dict[str, Any]) -> None:
    """Moves positional arguments into `keywords`, where None means not given."""
    if len(extras) > len(names):
        raise TypeError(f"{call}: got {extras!r} after the required arguments, but only {names} may come there.")
    for name, value in zip(names[: len(extras)], extras, strict=True):
        if keywords[name] is not None:
            raise TypeError(f"{call}: {name} is given both by position and by keyword.")
        keywords[name] = value


def _count(call: str, name: str, value: Any, least: int, most: int) -> Any:
    if isinstance(value, (bool, Tensor)) or not (isinstance(value, (int, torch.SymInt)) or hasattr(value, "__index__")):
        raise TypeError(f"{call}: {name} is {value!r}, but must be an int.")
    if not least <= value <= most:
        raise ValueError(f"{call}: {name} is {value}, but must be from {least} to {most}.")
    return value


def _new_output(q: Tensor, rows: int, width: int, dtype: torch.dtype, grows: bool) -> Tensor:
    stride = align(width, ROW_ALIGNMENT)
    elements = rows * stride
    if not grows or torch.compiler.is_compiling() or isinstance(elements, torch.SymInt):
        return q.new_empty((rows, stride), dtype=dtype).narrow(1, 0, width)
    # Each chunk of a prefill is a little wider than the last, so torch's allocator could reuse none of its blocks.
    # With four sizes to each doubling it can, and less than a fifth of a block is spare.
    step = 1 << max(0, int(elements).bit_length() - 3)
    return q.new_empty(align(elements, step), dtype=dtype).as_strided((rows, width), (max(stride, 1), 1))


def _output(call: str, q: Tensor, rows: int, width: int, dtype: Any, out: Tensor | None, grows: bool) -> Tensor:
    if dtype not in (None, torch.float32, torch.bfloat16):
        raise TypeError(f"{call}: logits_dtype is {dtype!r}, but must be torch.float32 or torch.bfloat16.")
    _count(call, "the number of rows in q", rows, 0, MAX_ROWS)
    if out is None:
        return _new_output(q, rows, width, dtype or torch.float32, grows)
    require(call, "out", out, (dtype,) if dtype else (torch.float32, torch.bfloat16), (2,))
    if out.shape[0] < rows or out.shape[1] < width:
        raise ValueError(f"{call}: out has shape {tuple(out.shape)}, but must be at least {(rows, width)}.")
    return out[:rows, :width]


def _queries(call: str, q: Queries, dims: int) -> tuple[Tensor, Tensor | None]:
    values, scales = (q, None) if isinstance(q, Tensor) else pair(call, "q", q)
    require(call, "q", values, (FP8, FP4), (dims,))
    return values, scales


def _ragged(call: str) -> Ragged:
    def logits_call(
        q: Queries,
        kv: tuple[Tensor, Tensor],
        weights: Tensor,
        cu_seq_len_k_start: Tensor,
        cu_seq_len_k_end: Tensor,
        *extras: Any,
        clean_logits: bool | None = None,
        max_seqlen_k: int | None = None,
        logits_dtype: torch.dtype | None = None,
        schedule_meta: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """logit[i, j] = sum over h of weights[i, h] * relu(q[i, h] . k[j]), for the keys from start[i] up to end[i].

        Args:
            q: FP8 [M, H, D], alone or paired with None. Or FP4 as int8 [M, H, D / 2], paired with int32 [M, H]: a word
                of UE8M0 scales for each head. H is 8 to 128 in steps of 8, and D is 32, 64 or 128.
            kv: Keys [N, D] of the type of q, and their scales [N]: float32 for FP8, a packed int32 word for FP4.
            weights: float32 [M, H].
            cu_seq_len_k_start, cu_seq_len_k_end: int32 [M], read on the device and clamped to 0..N.
            extras: Either (clean_logits, max_seqlen_k, logits_dtype) or (max_seqlen_k, logits_dtype, schedule_meta), as
                DeepGEMM's versions take them by position.
            clean_logits: Whether columns outside a row's range are -inf, rather than not written. It defaults to True,
                and must not be True with `max_seqlen_k`.
            max_seqlen_k: If above 0, the result is this wide and its column c is key start[i] + c.
            logits_dtype: torch.float32, the default, or torch.bfloat16.
            schedule_meta: A hint, which has no effect.
            out: A tensor at least as large as the result, whose top left corner is written and returned.

        Returns:
            The logits [M, N] or [M, max_seqlen_k]. Without `out`, their row stride is a multiple of 256.

        Raises:
            TypeError, ValueError: An argument has the wrong type, shape, alignment or device.
        """
        given: dict[str, Any] = {
            "clean_logits": clean_logits,
            "max_seqlen_k": max_seqlen_k,
            "logits_dtype": logits_dtype,
            "schedule_meta": schedule_meta,
        }
        width_first = bool(extras) and extras[0] is not None and not isinstance(extras[0], bool)
        names: tuple[str, ...] = ("clean_logits", "max_seqlen_k", "logits_dtype")
        if width_first:
            has_dtype = len(extras) > 1 and isinstance(extras[1], torch.dtype)
            names = (
                ("max_seqlen_k", "logits_dtype", "schedule_meta") if has_dtype else ("max_seqlen_k", "schedule_meta")
            )
        _name_extras(call, extras, names, given)
        if given["schedule_meta"] is not None:
            require(call, "schedule_meta", given["schedule_meta"], (torch.int32,))

        width = 0 if given["max_seqlen_k"] is None else _count(call, "max_seqlen_k", given["max_seqlen_k"], 0, MAX_KEYS)
        compressed = width_first or bool(width > 0)
        if compressed and given["clean_logits"]:
            raise ValueError(f"{call}: clean_logits is True, but must be False with max_seqlen_k={width}.")
        clean = not compressed if given["clean_logits"] is None else bool(given["clean_logits"])

        (values, scales), (keys, key_scales) = _queries(call, q, 3), pair(call, "kv", kv)
        require(call, "kv", keys, (values.dtype,), (2,))
        key_count = _count(call, "the number of keys in kv", keys.shape[0], 0, MAX_KEYS)
        width = width if compressed else key_count
        logits = _output(call, values, values.shape[0], width, given["logits_dtype"], out, grows=True)
        inputs = [values, scales, keys, key_scales, weights, cu_seq_len_k_start, cu_seq_len_k_end]
        launch.ragged(call, inputs, [logits], (compressed, clean))
        return logits

    return named(call, logits_call)


def _paged(call: str) -> Paged:
    def logits_call(
        q: Queries,
        kv_cache: Tensor,
        weights: Tensor,
        context_lens: Tensor,
        block_table: Tensor,
        schedule_meta: Tensor,
        max_context_len: int,
        *extras: Any,
        clean_logits: bool | None = None,
        logits_dtype: torch.dtype | None = None,
        indices: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The logits of fp8_mqa_logits, with each request's keys in the pages of a cache.

        Args:
            q: As in fp8_mqa_logits, but [B, next_n, H, D].
            kv_cache: uint8 [pages, P, 1, W + 4], for keys of W bytes. A page holds its P keys and then their P scales.
                P is 32, 64, 128 or 256.
            weights: float32 [B * next_n, H].
            context_lens: int32 [B, next_n], how many keys each row sees. With [B], row t sees length - next_n + t + 1.
            block_table: int32 [B, max_pages]. Key j is slot j % P of page block_table[b, j // P].
            schedule_meta: The result of get_paged_mqa_logits_metadata. A stale one only costs time.
            max_context_len: The width of the result.
            extras: Told by type: a bool is `clean_logits`, a dtype `logits_dtype`, and a tensor `indices`.
            clean_logits: Whether columns past a row's length are -inf. By default they are not written.
            logits_dtype, out: As in fp8_mqa_logits.
            indices: A hint, which has no effect.

        Returns:
            The logits [B * next_n, max_context_len].

        Raises:
            TypeError, ValueError: An argument has the wrong type, shape, alignment or device.
        """
        given: dict[str, Any] = {"clean_logits": clean_logits, "logits_dtype": logits_dtype, "indices": indices}
        for extra in extras:
            if extra is not None:
                name = (
                    "clean_logits"
                    if isinstance(extra, bool)
                    else "logits_dtype"
                    if isinstance(extra, torch.dtype)
                    else "indices"
                )
                _name_extras(call, (extra,), (name,), given)
        if given["indices"] is not None:
            require(call, "indices", given["indices"], (torch.int32,))
        values, scales = _queries(call, q, 4)
        at_most(call, "next_n (the second dimension of q)", values.shape[1], MAX_NEXT_N)
        width = _count(call, "max_context_len", max_context_len, 0, MAX_KEYS)
        logits = _output(
            call, values, values.shape[0] * values.shape[1], width, given["logits_dtype"], out, grows=False
        )
        inputs = [values, scales, kv_cache, weights, context_lens, block_table, schedule_meta]
        launch.paged(call, inputs, [logits], (bool(given["clean_logits"]),))
        return logits

    return named(call, logits_call)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Shares the keys of a step out among workers, on the device. One result serves every layer of that step.

    Args:
        context_lens: int32 [B] or [B, next_n], as fp8_paged_mqa_logits will get it.
        block_kv: The keys in a page: 32, 64, 128 or 256.
        num_sms: The number of workers, usually get_num_sms().
        indices: A hint, which has no effect.

    Returns:
        int32 [num_sms + 1, 2]: the request, and the split of 256 keys within it, at which each worker starts.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, value or device.
    """
    call = "get_paged_mqa_logits_metadata"
    require(call, "context_lens", context_lens, (torch.int32,), (1, 2))
    if indices is not None:
        require(call, "indices", indices, (torch.int32,))
    if block_kv not in PAGE_SIZES:
        raise ValueError(f"{call}: block_kv is {block_kv!r}, but the page size must be one of {PAGE_SIZES}.")
    schedule = context_lens.new_empty((_count(call, "num_sms", num_sms, 1, MAX_WORKERS) + 1, 2))
    launch.schedule(call, [context_lens], [schedule])
    return schedule


fp8_mqa_logits = _ragged("fp8_mqa_logits")
fp8_fp4_mqa_logits = _ragged("fp8_fp4_mqa_logits")
fp8_paged_mqa_logits = _paged("fp8_paged_mqa_logits")
fp8_fp4_paged_mqa_logits = _paged("fp8_fp4_paged_mqa_logits")
