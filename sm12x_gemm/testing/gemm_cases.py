"""Cases of the GEMMs, in every grouping."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..base import settings
from ..base.integers import align, ceil_div
from ..core.plan import Plan
from ..reference.gemm import expert_rows
from .cases import Case, Device, Samples, Sizes, absolute, covering, int32, take
from .checker import Core, Guarded, Mismatch, check, core_for, is_poison
from .inputs import BF16, FORMATS, FP4_TOKEN_FORMATS, FP8_BLOCKS, Formats, Layout, Random, poison


@dataclass
class GemmCase(Case):
    """call(*before, a, b, d, *after, **options)"""

    call: str
    a: Any
    b: Any
    output: Guarded
    after: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    before: tuple[Any, ...] = ()

    @property
    def d(self) -> Tensor:
        return self.output.tensor

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (*self.before, self.a, self.b, self.d, *self.after), self.options

    def outputs(self) -> list[Tensor]:
        return [self.d]

    def _exact(self, a: Any, b: Any, options: dict[str, Any]) -> Tensor:
        d = torch.full(self.d.shape, -1.0, dtype=torch.float64, device=self.d.device)
        getattr(reference, self.call)(*self.before, a, b, d, *self.after, **options)
        return d

    def _expected(self) -> tuple[Tensor, Tensor]:
        """Each element's exact value and its sum of |a||b|. Both are -1 where no result belongs."""
        unsigned = {name: absolute(value) if name == "c" else value for name, value in self.options.items()}
        return self._exact(self.a, self.b, self.options), self._exact(absolute(self.a), absolute(self.b), unsigned)

    def check(self, plan: Plan | None = None, core: Core | None = None, padding: bool = True) -> float:
        """`padding=False` is for other libraries, which may write to rows that hold no result."""
        exact, magnitude = self._expected()
        worst = check(self.d, exact, magnitude, core or core_for(self.d.device, plan, fp8=isinstance(self.a, tuple)))
        self.output.check()
        if padding and (written := (magnitude < 0) & ~is_poison(self.d)).any():
            raise Mismatch(f"rows that hold no result were written, first at {written.nonzero()[0].tolist()}")
        return worst

    def _experts(self) -> Tensor:
        """In a contiguous layout, each row's expert or -1."""
        experts = torch.full((len(self.d),), -1, dtype=torch.int32, device=self.d.device)
        groups, psum = len(self.b[0] if isinstance(self.b, tuple) else self.b), self.options.get("use_psum_layout")
        for expert, rows in expert_rows(self.after[0], groups, len(self.d), bool(psum)):
            experts[rows] = expert
        return experts

    def live_rows(self) -> Tensor:
        """Whether each row of d holds a result."""
        if self.call.startswith("m_grouped") and self.call.endswith("contiguous"):
            return self._experts() >= 0
        if self.call.endswith("masked"):
            return torch.arange(self.d.shape[1], device=self.d.device) < self.after[0][:, None]
        return torch.ones(self.d.shape[:-1], dtype=torch.bool, device=self.d.device)

    @cached_property
    def _expected_in_some_rows(self) -> tuple[int, Tensor, Tensor, Tensor]:
        """The dimension of the rows, some rows that hold results, and what is expected in them."""
        dim, live = int(self.call.endswith("masked")), self.live_rows()
        rows = live.movedim(dim, 0).reshape(live.shape[dim], -1).any(1).nonzero()[:, 0]
        # An expert's last tile may have a single row, so the row before each gap is checked too.
        rows = torch.cat([rows[covering(len(rows), rows.device)], rows[:-1][rows.diff() > 1]]).unique()
        after, options = self.after, dict(self.options)
        if self.call.endswith("contiguous"):
            after, options["use_psum_layout"] = (self._experts()[rows],), False
        elif self.call.endswith("masked"):
            after = (torch.searchsorted(rows, after[0].long()), *after[1:])
        elif "c" in options:
            options["c"] = take(options["c"], dim, rows)
        output = Guarded(take(self.d, dim, rows).shape, self.d.dtype, self.d.device)
        part = replace(self, a=take(self.a, dim, rows), output=output, after=after, options=options)
        return dim, rows, *part._expected()

    def check_quickly(self, core: Core | None = None) -> None:
        """What it expects is kept, as the tuner checks many plans. So the operands must not change afterwards."""
        dim, rows, exact, magnitude = self._expected_in_some_rows
        check(take(self.d, dim, rows), exact, magnitude, core or core_for(self.d.device))
        if not self.d[self.live_rows()].isfinite().all():
            raise Mismatch("some live rows were not written in full")


def _operands(
    random: Random, a: Sequence[int], b: Sequence[int], formats: Formats, layout: Layout, padding: Tensor | None = None
) -> tuple[Any, Any]:
    activations = random.operand(a, formats.sfa, formats.a_type, layout)
    if padding is not None:
        for part in (activations,) if formats == BF16 else activations:
            poison(part, padding)
    return activations, random.operand(b, formats.sfb, formats.b_type, layout)


def dense(
    m: int,
    n: int,
    k: int,
    device: Device,
    formats: Formats = FP8_BLOCKS,
    *,
    dtype: torch.dtype = torch.bfloat16,
    layout: Layout = "usual",
    accumulate: bool = False,
    gap: int = 0,
    seed: int = 0,
) -> GemmCase:
    random = Random(device, seed)
    a, b = _operands(random, (m, k), (n, k), formats, layout)
    options = formats.recipe | ({"c": random.normal((m, n), dtype) * 8} if accumulate else {})
    call = "bf16_gemm_nt" if formats == BF16 else "fp8_gemm_nt"
    return GemmCase(call, a, b, Guarded((m, n), dtype, device, gap), options=options)


def masked(
    counts: Sequence[int],
    m: int,
    n: int,
    k: int,
    device: Device,
    formats: Formats = FP8_BLOCKS,
    *,
    expected_m: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    layout: Layout = "usual",
    gap: int = 0,
    seed: int = 0,
) -> GemmCase:
    """Groups with room for `m` rows, of which `counts` are live."""
    groups, masked_m = len(counts), int32(counts, device)
    padding = torch.arange(m, device=device) >= masked_m[:, None]
    a, b = _operands(Random(device, seed), (groups, m, k), (groups, n, k), formats, layout, padding)
    if expected_m is None:
        expected_m = min(m, max(0, ceil_div(sum(counts), max(1, groups))))
    call = "m_grouped_bf16_gemm_nt_masked" if formats == BF16 else "m_grouped_fp8_gemm_nt_masked"
    return GemmCase(call, a, b, Guarded((groups, m, n), dtype, device, gap), (masked_m, expected_m), formats.recipe)


def contiguous(
    counts: Sequence[int],
    n: int,
    k: int,
    device: Device,
    formats: Formats = FP8_BLOCKS,
    *,
    psum: bool = False,
    spare_rows: int = 0,
    dtype: torch.dtype = torch.bfloat16,
    layout: Layout = "usual",
    gap: int = 0,
    seed: int = 0,
    weights: Any = None,
    zero_padding: bool = False,
) -> GemmCase:
    """`counts` rows for each expert, padded to the alignment now in force, then `spare_rows` more of padding.

    `weights` is another case's b, to be shared rather than drawn again. With `zero_padding` the call keeps its
    default, and otherwise it is told to leave the padding, so that a stray write there shows.
    """
    experts: list[int] = []
    ends = []
    for group, count in enumerate(counts):
        ends.append(len(experts) + count)
        experts += [group] * count + [-1] * (-count % settings.get_mk_alignment_for_contiguous_layout())
    index = int32(experts + [-1] * spare_rows, device)
    a, b = _operands(
        Random(device, seed), (len(index), k), (len(counts) if weights is None else 0, n, k), formats, layout, index < 0
    )
    b = b if weights is None else weights
    call = "m_grouped_bf16_gemm_nt_contiguous" if formats == BF16 else "m_grouped_fp8_gemm_nt_contiguous"
    after, options = (int32(ends, device), {"use_psum_layout": True}) if psum else (index, {})
    options |= {} if zero_padding else {"ensure_zero_padding": False}
    return GemmCase(call, a, b, Guarded((len(index), n), dtype, device, gap), (after,), formats.recipe | options)


def einsum(
    tokens: int,
    groups: int,
    n: int,
    k: int,
    device: Device,
    formats: Formats = FP8_BLOCKS,
    *,
    token_major: bool = False,
    seed: int = 0,
) -> GemmCase:
    """A is a transposed view of [groups, tokens, k], or contiguous if `token_major`. Both scales have one depth."""
    if formats.sfa is None or formats.sfb is None or formats.sfa.depth != formats.sfb.depth:
        raise ValueError(f"einsum: one recipe cannot describe {formats}")
    a, b = _operands(Random(device, seed), (groups, tokens, k), (groups, n, k), formats, "usual")
    a = tuple(part.transpose(0, 1).contiguous() if token_major else part.transpose(0, 1) for part in a)
    options = {"recipe": (1, formats.sfb.rows, formats.sfb.depth)}
    output = Guarded((tokens, groups, n), torch.bfloat16, device)
    return GemmCase("fp8_einsum", a, b, output, options=options, before=("bhr,hdr->bhd",))


def samples(sizes: Sizes) -> Samples:
    """Float32 scales are applied in software and packed ones may go to the MMA, so each kind has its samples."""
    n, k, few, many = sizes.n, sizes.k, sizes.few_rows, sizes.many_rows
    made: Samples = {}
    for name in ("float32", "packed", "packed-float32", "mxfp8", "mxfp4", "bf16"):
        for rows in (few, many):
            made[f"dense, {rows} rows, {name}"] = partial(dense, rows, n, k, formats=FORMATS[name])
    made["dense, 1 row, float32"] = partial(dense, 1, n, k)  # on Hopper, `few` is too many for the stream kernel
    for rows in (few, many):
        counts = [0, 1, rows, 2, 0]
        made[f"masked, {rows} rows"] = partial(masked, counts, rows + 3, n, k, expected_m=rows)
        made[f"contiguous, {rows} rows, mxfp4"] = partial(contiguous, counts, n, k, formats=FORMATS["mxfp4"])
    made["contiguous, prefix sums"] = partial(contiguous, counts, n, k, psum=True)
    made["zeroed padding"] = partial(contiguous, counts, n, k, psum=True, spare_rows=128, zero_padding=True)
    for name in ("mxfp4-mxfp4", "mxfp4-fp8", "nvfp4"):
        made[f"dense, {many} rows, {name}"] = partial(dense, many, n, align(k, 64), formats=FP4_TOKEN_FORMATS[name])
    made["einsum"] = partial(einsum, few, 3, n, k)
    return made
