"""Cases of sparse attention. Slots that no row uses hold NaN, and indices past a length name one of those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.integers import align, ceil_div
from ..core.plan import Plan
from ..ops.attention.problem import VALUE_DIM, Layout, format_name, stored_bytes
from ..reference import attention as maths
from .cases import Case, Device, Samples, Sizes, spread
from .checker import CORE_ERROR, POISON, Core, Guarded, Mismatch, check
from .inputs import Random

CHECKED_ROWS = 80
WEIGHT_ERROR = 2**-8  # of rounding a probability to bfloat16


@dataclass
class Keys:
    """A paged cache, with the indices [B, S, K] and the lengths [B] that choose from it."""

    cache: Tensor
    indices: Tensor
    lengths: Tensor | None = None


def empty_cache(layout: Layout, dim: int, pages: int, page: int, device: Device, gap: int = 0) -> Tensor:
    """A cache of NaN, with pages padded as vLLM pads them and then by `gap` bytes."""
    width = stored_bytes(layout, dim)
    stride = align(page * width, 576 if layout == "v4" else 1) + gap
    memory = torch.full((pages, stride), POISON, dtype=torch.uint8, device=device)
    cache = memory[:, : page * width].unflatten(1, (page, 1, width))
    return cache.view(torch.bfloat16) if layout == "bf16" else cache


def write_keys(cache: Tensor, layout: Layout, slots: Tensor, random: Random) -> None:
    """Fills these slots with keys near 1 in size, whose scales are up to 8 times apart."""
    page, row, count = slots.long() // cache.shape[1], slots.long() % cache.shape[1], len(slots)
    if cache.dtype == torch.bfloat16:
        cache[page, row, 0] = random.values((count, cache.shape[-1]), "bf16")
        return
    values, scales, rest = maths.cache_parts(cache)
    values[page, row] = random.values((count, values.shape[-1])).view(torch.uint8)
    if rest.shape[-1]:
        rest[page, row] = random.values((count, 64), "bf16").view(torch.uint8)
    if layout == "v32":
        scales[page, row] = torch.exp2(random.integers(-8000, -5000, (count, 4)) / 1000).view(torch.uint8)
    else:
        scales[page, row] = random.integers(119, 123, (count, scales.shape[-1]), torch.uint8)


def random_keys(
    random: Random,
    layout: Layout,
    dim: int,
    shape: tuple[int, int, int],
    lengths: Sequence[int] | None = None,
    *,
    slots: int = 4096,
    page: int = 64,
    gap: int = 0,
    holes: bool = True,
    distinct: bool = False,
) -> Keys:
    """Indices of this shape. With `holes`, about one in eight lies outside the cache. `distinct` repeats none."""
    cache = empty_cache(layout, dim, ceil_div(slots, page), page, random.device, gap)
    indices = (
        random.permutation(slots - 1)[: math.prod(shape)].view(shape) + 1
        if distinct
        else random.integers(1, slots, shape)
    )
    write_keys(cache, layout, indices.unique(), random)
    if holes:
        draw = random.integers(0, 32, shape)
        for value, outside in enumerate((-1, -1, -(2**31), len(cache) * page)):
            indices.masked_fill_(draw == value, outside)
    if lengths is None:
        return Keys(cache, indices)
    given = torch.tensor(lengths, dtype=torch.int32, device=random.device)
    return Keys(
        cache, indices.masked_fill_(torch.arange(shape[2], device=random.device) >= given[:, None, None], 0), given
    )


def _check_statistic(name: str, actual: Tensor, exact: Tensor, allowed: Tensor) -> float:
    finite = exact.isfinite()
    if not torch.equal(actual[~finite].double(), exact[~finite]):
        raise Mismatch(f"{name} is {actual[~finite][0].item()} for a row with no keys, not {exact[~finite][0].item()}")
    return check(actual[finite], exact[finite], allowed[finite] / CORE_ERROR["mma"], "mma")


def _exact_row(q: Tensor, keys: Tensor, scale: float, sink: Tensor | None) -> tuple[Tensor, ...]:
    """A row's result and the error allowed in it, and its largest scores and lse with the error allowed in those.

    A score may be off by the MMA's share of its sum of |q||k|, and a probability by that and its rounding.
    """
    probabilities, max_logits, lse = maths.softmax_of_row(q, keys, scale, sink)
    sizes = q.double().abs() @ keys.abs().T * abs(scale)
    score_error = CORE_ERROR["mma"] * (1 + torch.nn.functional.pad(sizes, (0, 1)).amax(-1))
    values = keys[:, :VALUE_DIM]
    allowed = (WEIGHT_ERROR + 2 * score_error[:, None]) * (probabilities @ values.abs()) + 2**-126
    return probabilities @ values, allowed, max_logits, lse, score_error


def _check_whole(output: Guarded) -> None:
    """What can be said of the rows that are not compared."""
    if (spoilt := output.tensor.flatten(0, -3).isnan().any(-1).any(-1)).any():
        raise Mismatch(f"rows {spoilt.nonzero()[:8, 0].tolist()} hold NaN")
    output.check()


@dataclass
class AttentionCase(Case):
    """For flash_mla_sparse_fwd, `q` is [M, H, D], and the one cache is [N, 1, D]."""

    q: Tensor
    keys: list[Keys]
    sink: Tensor | None
    scale: float
    output: Guarded
    call: str = "flash_mla_with_kvcache"
    invariant: bool = False
    kv_format: str | None = None

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        first, *extra = self.keys
        keywords: dict[str, Any] = {"attn_sink": self.sink, "topk_length": first.lengths}
        if self.call == "flash_mla_sparse_fwd":
            return (self.q, first.cache, first.indices, self.scale), keywords | {"out": self.output.tensor}
        keywords |= {
            "softmax_scale": self.scale,
            "is_fp8_kvcache": first.cache.dtype != torch.bfloat16,
            "indices": first.indices,
            "out": self.output.tensor,
            "enable_batch_invariant": self.invariant,
            "kv_format": self.kv_format,
        }
        for keys in extra:
            keywords |= {
                "extra_k_cache": keys.cache,
                "extra_indices_in_kvcache": keys.indices,
                "extra_topk_length": keys.lengths,
            }
        return (self.q, first.cache, None, None, VALUE_DIM, None), keywords

    def outputs(self) -> list[Tensor]:
        return [self.output.tensor, *self.result[1:]]

    def check(self, plan: Plan | None = None, core: Core | None = None) -> float:
        q, out = self.q.flatten(0, -3), self.output.tensor.flatten(0, -3)
        is_paged = self.call == "flash_mla_with_kvcache"
        statistics = (
            {"lse": self.result[1].mT.flatten(0, 1)}
            if is_paged
            else {"max_logits": self.result[1], "lse": self.result[2]}
        )
        sources = [
            maths.by_row(keys.cache if is_paged else keys.cache[:, None], keys.indices, keys.lengths)
            for keys in self.keys
        ]
        worst = 0.0
        for row in spread(len(q), CHECKED_ROWS, "cpu").tolist():
            keys = maths.keys_of_row(sources, row, q.shape[-1], self.kv_format)
            exact, allowed, max_logits, lse, score_error = _exact_row(q[row], keys, self.scale, self.sink)
            try:
                worst = max(worst, check(out[row], exact, allowed / CORE_ERROR["mma"], "mma"))
                for name, actual in statistics.items():
                    worst = max(
                        worst, _check_statistic(name, actual[row], lse if name == "lse" else max_logits, score_error)
                    )
            except Mismatch as error:
                raise Mismatch(f"row {row}: {error}") from None
        _check_whole(self.output)
        return worst


@dataclass
class SparseMlaCase(Case):
    q: Tensor
    q_rope: Tensor | None
    cache: Tensor
    indices: Tensor
    block_table: Tensor
    request_ids: Tensor
    value_weight: Tensor | None
    scale: float
    kv_format: str | None
    output: Guarded
    call: str = "sparse_mla"

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        keywords = {"q_rope": self.q_rope, "value_weight": self.value_weight, "kv_format": self.kv_format}
        positional = self.q, self.cache, self.indices, self.block_table, self.request_ids, self.scale
        return positional, keywords | {"out": self.output.tensor}

    def check(self, plan: Plan | None = None, core: Core | None = None) -> float:
        q = self.q if self.q_rope is None else torch.cat([self.q, self.q_rope], -1)
        source = self.cache, maths.slots_of(self.cache, self.indices, self.block_table, self.request_ids), None
        worst = 0.0
        for row in spread(len(q), CHECKED_ROWS, "cpu").tolist():
            keys = maths.keys_of_row([source], row, q.shape[-1], self.kv_format)
            exact, allowed, *_ = _exact_row(q[row], keys, self.scale, None)
            if self.value_weight is not None:
                # The dimensions' errors are independent, so they add as squares. Their plain sum would pass anything.
                weight, each = self.value_weight.double(), allowed + WEIGHT_ERROR * exact.abs()
                allowed = 4 * (weight * each[:, None]).norm(dim=-1)
                exact = (weight * exact[:, None]).sum(-1)
            try:
                worst = max(worst, check(self.output.tensor[row], exact, allowed / CORE_ERROR["mma"], "mma"))
            except Mismatch as error:
                raise Mismatch(f"row {row}: {error}") from None
        _check_whole(self.output)
        return worst


def attention(
    requests: int,
    heads: int,
    width: int,
    device: Device,
    layout: Layout = "v32",
    *,
    queries: int = 1,
    dim: int | None = None,
    lengths: Sequence[int] | None = None,
    sink: bool = False,
    extra_width: int | None = None,
    extra_lengths: Sequence[int] | None = None,
    extra_page: int = 2,
    seed: int = 0,
    **cache: Any,
) -> AttentionCase:
    """A case of flash_mla_with_kvcache. `cache` takes the keywords of random_keys."""
    random, dim = Random(device, seed), dim or (512 if layout in ("v4", "v41") else 576)
    keys = [random_keys(random, layout, dim, (requests, queries, width), lengths, **cache)]
    if extra_width is not None:
        shape, cache["page"] = (requests, queries, extra_width), extra_page
        keys.append(random_keys(random, layout, dim, shape, extra_lengths, **cache))
    q, sinks = random.values((requests, queries, heads, dim), "bf16"), None
    if sink:
        sinks = random.normal((heads,)) * 2 + math.log(1 + width)
    output = Guarded((requests, queries, heads, VALUE_DIM), torch.bfloat16, device)
    kv_format = format_name(layout, dim) if stored_bytes(layout, dim) == 528 else None  # others need no name
    return AttentionCase(q, keys, sinks, dim**-0.5, output, kv_format=kv_format)


def unpaged_attention(rows: int, heads: int, width: int, device: Device, **more: Any) -> AttentionCase:
    """A case of flash_mla_sparse_fwd. `more` takes the keywords of attention."""
    case = attention(rows, heads, width, device, "bf16", page=1, **more)
    case.q, case.keys[0].cache = case.q[:, 0], case.keys[0].cache[:, 0]
    case.call, case.output = "flash_mla_sparse_fwd", Guarded((rows, heads, VALUE_DIM), torch.bfloat16, device)
    return case


def sparse_mla(
    rows: int, heads: int, width: int, device: Device, *, requests: int = 3, outputs: int = 0, **more: Any
) -> SparseMlaCase:
    """Each request has all the cache's pages, in an order of its own. `more` takes the keywords of attention."""
    plain, random = attention(rows, heads, width, device, **more), Random(device, 1)
    cache, slots = plain.keys[0].cache, plain.keys[0].indices[:, 0]
    pages, page = cache.shape[:2]
    table = torch.stack([random.permutation(pages) for _ in range(requests)]).int()
    request_ids = random.integers(0, requests, (rows,))
    places = table.argsort()[request_ids.long()].gather(1, (slots.long() // page).clamp(0, pages - 1))
    indices = torch.where((slots >= 0) & (slots < pages * page), places.int() * page + slots % page, slots)
    q, rope = (part.contiguous() for part in plain.q[:, 0].tensor_split([VALUE_DIM], -1))
    weight = random.values((heads, outputs, VALUE_DIM), "bf16") if outputs else None
    output = Guarded((rows, heads, outputs or VALUE_DIM), torch.bfloat16, device)
    q_rope = rope if rope.shape[-1] else None
    return SparseMlaCase(q, q_rope, cache, indices, table, request_ids, weight, plain.scale, plain.kv_format, output)


def samples(sizes: Sizes) -> Samples:
    rows, width = sizes.few_rows, min(sizes.keys // 10, 2048)
    lengths = [width * row // (rows - 1) for row in range(rows)]
    second: dict[str, Any] = {"extra_width": width, "extra_lengths": lengths}
    return {
        "attention V3.2": partial(attention, rows, 16, width, layout="v32"),
        # One row with this many keys is split among blocks, and so needs the merge.
        "attention V3.2, split keys": partial(attention, 1, 8, 500, layout="v32"),
        "attention V4": partial(attention, rows, 40, 40, layout="v4", sink=True, **second),
        "attention V4.1": partial(attention, rows, 8, 40, layout="v41", sink=True, **second),
        "attention by position, projected": partial(sparse_mla, 3, 5, 300, outputs=128),
        "attention bf16": partial(unpaged_attention, rows, 6, 30, sink=True, lengths=lengths),
    }
