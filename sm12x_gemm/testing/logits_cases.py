"""Cases of the ragged and the paged logits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sm12x_gemm

from .. import reference
from ..base.encoding import FP4
from ..base.formats import ValueType
from ..base.integers import align, ceil_div
from ..core.plan import Plan
from .cases import Case, Device, Samples, Sizes, absolute, covering, int32, take
from .checker import POISON, Core, Mismatch, check, core_for, same_bits
from .inputs import Random, poison

# A block takes up to 4 rows, and a row of many keys is slow in float64. So the check covers positions, not blocks.
QUICKLY_CHECKED_ROWS = {"tallest": 4, "step": 61}


@dataclass
class LogitsCase(Case):
    """call(q, kv, weights, *after, **options). `after` is (starts, ends) or (lengths, table, schedule, width)."""

    call: str
    q: Any
    kv: Any
    weights: Tensor
    after: tuple[Any, ...]
    options: dict[str, Any]

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.q, self.kv, self.weights, *self.after), self.options

    def check(self, plan: Plan | None = None, core: Core | None = None) -> float:
        is_paged, width = isinstance(self.kv, Tensor), self.options.get("max_seqlen_k", 0)
        if not is_paged:
            unsigned = absolute(self.kv)
        else:
            keys, scales = reference.split_pages(unsigned := self.kv.clone(memory_format=torch.contiguous_format))
            fp4 = self.q[0].dtype == FP4
            keys &= 0x77 if fp4 else 0x7F
            scales[..., 3] &= 0xFF if fp4 else 0x7F
        call = getattr(reference, self.call)
        options = {"logits_dtype": torch.float64} | ({"max_seqlen_k": width} if width else {})
        exact = call(self.q, self.kv, self.weights, *self.after, **options)
        magnitude = call(absolute(self.q), unsigned, self.weights.abs(), *self.after, **options)
        worst = check(self.result, exact, magnitude, core or core_for(self.weights.device, plan))
        if not width and self.options.get("clean_logits", not is_paged):
            dirty = (magnitude < 0) & (self.result != -torch.inf)
            if dirty.any():
                raise Mismatch(f"columns out of range are not -inf, first at {dirty.nonzero()[0].tolist()}")
        return worst

    def check_quickly(self, core: Core | None = None) -> None:
        if isinstance(self.kv, Tensor):
            self.check(core=core)
            return
        rows = covering(len(self.weights), self.weights.device, **QUICKLY_CHECKED_ROWS)
        part = replace(self, q=take(self.q, 0, rows), weights=self.weights[rows], after=take(self.after, 0, rows))
        part.result = self.result[rows]
        part.check(core=core)
        starts, ends = (bound[:, None] for bound in self.after)
        first = 0 if self.options.get("max_seqlen_k") else starts
        columns = torch.arange(self.result.shape[1], device=rows.device)
        if (self.result.isnan() & (columns >= first) & (columns < first + ends - starts)).any():
            raise Mismatch("some logits in range were not written")


@dataclass
class ScheduleCase(Case):
    lengths: Tensor
    workers: int
    call: str = "get_paged_mqa_logits_metadata"

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.lengths, 64, self.workers), {}

    def check(self, plan: Plan | None = None, core: Core | None = None) -> float:
        if not same_bits(self.result, self.bound(reference)()):
            raise Mismatch("the schedule differs from the reference's")
        return 0.0


def _queries(random: Random, shape: Sequence[int], kind: ValueType) -> tuple[Any, Tensor]:
    values, scales = random.vectors(shape, kind)
    weights = random.normal(shape[:-1]).flatten(0, -2)
    return ((values, scales), weights) if kind == "e2m1" else ((values, None), weights / 64)


def ragged(
    starts: Sequence[int],
    ends: Sequence[int],
    keys: int,
    device: Device,
    *,
    heads: int = 64,
    head_dim: int = 128,
    kind: ValueType = "e4m3",
    seed: int = 0,
    **options: Any,
) -> LogitsCase:
    """A query row for each range of keys. `options` go to the call."""
    random = Random(device, seed)
    q, weights = _queries(random, (len(starts), heads, head_dim), kind)
    kv = random.vectors((keys, head_dim), kind)
    return LogitsCase("fp8_fp4_mqa_logits", q, kv, weights, (int32(starts, device), int32(ends, device)), options)


def paged(
    lengths: Sequence[int],
    device: Device,
    *,
    next_n: int = 1,
    heads: int = 64,
    head_dim: int = 128,
    page: int = 64,
    kind: ValueType = "e4m3",
    width: int | None = None,
    flat_lengths: bool = False,
    page_gap: int = 0,
    seed: int = 0,
    library: Any = sm12x_gemm,
    **options: Any,
) -> LogitsCase:
    """A request for each length, its pages shuffled. `library` makes the schedule, and `options` go to the call.

    Row t of a request sees length - next_n + t + 1 keys. `flat_lengths` passes them as [B] rather than [B, next_n].
    """
    random = Random(device, seed)
    q, weights = _queries(random, (len(lengths), next_n, heads, head_dim), kind)
    width = max(lengths, default=0) if width is None else width
    lens = int32(lengths, device)

    # The last of the shuffled pages holds only NaN, and the table's unused entries name it.
    pages = sum(ceil_div(length, page) for length in lengths) + 1
    order = random.permutation(pages)
    filled = (lens[:, None] - torch.arange(0, align(max([1, width, *lengths]), page), page, device=device)).clamp(
        0, page
    )
    table = order[-1].repeat(filled.shape).masked_scatter_(filled > 0, order)
    slots = torch.zeros(pages, dtype=filled.dtype, device=device).index_put_((table.long(),), filled)

    keys, scales = random.vectors((pages, page, head_dim), kind)
    token_bytes = keys.shape[-1] + 4
    storage = torch.full((pages, page * token_bytes + page_gap), POISON, dtype=torch.uint8, device=device)
    cache = storage[:, : page * token_bytes].unflatten(1, (page, 1, token_bytes))
    unused = torch.arange(page, device=device) >= slots[:, None]
    for part, source in zip(reference.split_pages(cache), (keys, scales[..., None]), strict=True):
        part.copy_(poison(source, unused).view(torch.uint8))

    if not flat_lengths:
        lens = (lens[:, None] + int32(range(1 - next_n, 1), device)).clamp(min=0)
    schedule = library.get_paged_mqa_logits_metadata(lens, page, library.get_num_sms())
    return LogitsCase("fp8_fp4_paged_mqa_logits", q, cache, weights, (lens, table, schedule, width), options)


def samples(sizes: Sizes) -> Samples:
    keys, rows = sizes.keys, sizes.few_rows
    starts, lengths = [row * keys // (2 * rows) for row in range(rows)], [keys, 0, 65, keys // 3]
    ends = [keys - start for start in starts]
    made: Samples = {"paged schedule": lambda device: ScheduleCase(int32(lengths, device), 48)}
    forms: dict[str, dict[str, Any]] = {"FP8": {}, "FP4": {"kind": "e2m1", "heads": 32}}
    for name, options in forms.items():
        made[f"ragged logits, {name}"] = partial(ragged, starts, ends, keys, **options)
        made[f"paged logits, {name}"] = partial(paged, lengths, next_n=2, clean_logits=True, **options)
    return made
