"""The GEMM benchmarks: some live rows for each weight matrix. The shapes are DeepSeek V3's, V3.2's and V4's."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import testing
from ..base.encoding import ceil_to_ue8m0
from ..base.formats import ScaleFormat
from ..base.integers import align, ceil_div
from ..core import runtime
from .benchmark import Benchmark, Entrant
from .libraries import CUBLASLT, DEEP_GEMM, OURS, Library

Shape = tuple[int, int]  # N and K

EXPERT_SHAPES = ((4096, 7168), (7168, 2048))
WEIGHT_SHAPES = ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), *EXPERT_SHAPES)
NARROW_SHAPES = ((576, 7168), (1536, 4096))
MAX_MOVED_OUTPUT_BYTES = 32 << 20  # timing calls at new addresses holds an output for each of them at once

SWEEP_SHAPE = (4096, 7168)
_LARGE_MS = (777, 1023, 1025, 2047, 3001, 4097)
# Plans change where a tile fills up, so both sides of each such M are timed.
_FULL_TILES = (*range(16, 128, 8), *range(128, 513, 16))
SWEEP_MS = (*range(1, 16), *(m + over for m in _FULL_TILES for over in (0, 1)), *_LARGE_MS)
EVERY_M = (*range(1, 514), *_LARGE_MS)


class Gemm(Benchmark):
    n: int
    k: int

    @property
    def counts(self) -> list[int]:
        """The live rows of each group."""
        raise NotImplementedError

    @property
    def formats(self) -> testing.Formats:
        return testing.FP8_BLOCKS

    @property
    def flops(self) -> int:
        return 2 * sum(self.counts) * self.n * self.k

    @property
    def moved_bytes(self) -> int:
        def scale_bytes(rows: int, form: ScaleFormat | None) -> int:
            return ceil_div(rows, form.rows) * ceil_div(self.k, form.depth) * (1 if form.is_ue8m0 else 4) if form else 0

        formats, counts = self.formats, self.counts
        weights = self.n * self.k // (2 if formats.b_type == "e2m1" else 1) + scale_bytes(self.n, formats.sfb)
        row = self.k + scale_bytes(1, formats.sfa) + 2 * self.n
        return sum(count > 0 for count in counts) * weights + sum(counts) * row

    @property
    def _is_hopper(self) -> bool:
        return runtime.runtime_for(self.device).card.is_hopper

    def draw(self) -> testing.GemmCase:
        raise NotImplementedError

    def with_scales_for_the_peer(self, case: testing.GemmCase) -> testing.GemmCase:
        """Off Hopper, DeepGEMM traps on a scale that is not a power of two."""
        for _, scales in (case.a, case.b):
            if not self._is_hopper and scales.dtype == torch.float32:
                scales.copy_(ceil_to_ue8m0(scales))
        return case

    def make(self) -> testing.GemmCase:
        return self.with_scales_for_the_peer(self.draw())

    def with_new_output(self, case: testing.GemmCase) -> testing.GemmCase | None:
        if case.d.nbytes > MAX_MOVED_OUTPUT_BYTES:
            return None
        return replace(case, output=testing.Guarded(case.d.shape, case.d.dtype, case.d.device))

    def adapt(self, case: testing.GemmCase, library: Library) -> testing.GemmCase:
        """Off Hopper vLLM packs the scales ahead of the call. Otherwise DeepGEMM would do it inside the timing."""
        if library != DEEP_GEMM or self._is_hopper or case.b[1].dtype != torch.float32:
            return case

        def packed(values: Tensor, scales: Tensor, rows: int) -> tuple[Tensor, Tensor]:
            size, groups = values.shape[-2:], len(values) if values.dim() == 3 else None
            return values, library.module.transform_sf_into_required_layout(scales, *size, (rows, 128), groups)

        b = packed(case.b[0], case.b[1], 128)
        if case.call != "fp8_einsum":
            return replace(case, a=packed(case.a[0], case.a[1], 1), b=b)
        by_group = packed(case.a[0].transpose(0, 1), case.a[1].transpose(0, 1), 1)
        return replace(case, a=tuple(part.transpose(0, 1) for part in by_group), b=b, options={"recipe": (1, 1, 128)})


@dataclass(frozen=True)
class Dense(Gemm):
    m: int
    n: int
    k: int
    packed: bool = False  # packed activation scales with float32 weight scales, which vLLM sends on SM12x

    @property
    def label(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"

    @property
    def counts(self) -> list[int]:
        return [self.m]

    @property
    def formats(self) -> testing.Formats:
        return testing.FORMATS["packed-float32" if self.packed else "float32"]

    def draw(self) -> testing.GemmCase:
        return testing.dense(self.m, self.n, self.k, self.device, self.formats)

    def rival(self, with_deep_gemm: bool) -> Entrant | None:
        if self.packed:  # packed scales should be no slower than float32 ones
            return Entrant("float32 scales", replace(self, packed=False), OURS)
        per_tensor = PerTensor(self.m, self.n, self.k, device=self.device)
        return super().rival(with_deep_gemm) or Entrant(CUBLASLT.name, per_tensor, CUBLASLT)


class _ScaledMmCase(testing.GemmCase):
    def bound(self, library: Any = torch) -> Callable[[], Any]:
        one = torch.ones((), device=self.d.device)
        return partial(library._scaled_mm, self.a[0], self.b[0].T, one, one, out_dtype=self.d.dtype, out=self.d)


class PerTensor(Dense):
    """The same values for torch._scaled_mm with one scale a tensor: less work, but cuBLASLt runs it on every card."""

    def draw(self) -> testing.GemmCase:
        case = super().draw()
        case.a[1].fill_(1)
        case.b[1].fill_(1)
        return _ScaledMmCase(case.call, case.a, case.b, case.output)


@dataclass(frozen=True)
class Masked(Gemm):
    groups: int
    expected_m: int
    n: int
    k: int
    room: int = 256  # rows of a group in the buffers, or more if they are needed

    @property
    def label(self) -> str:
        return f"{self.groups} of ~{self.expected_m} x {self.n} x {self.k}"

    @cached_property
    def counts(self) -> list[int]:
        draw = random.Random(0)
        return [round(self.expected_m * draw.uniform(0.7, 1.3)) for _ in range(self.groups)]

    def draw(self) -> testing.GemmCase:
        room = align(max(self.counts), self.room)
        return testing.masked(self.counts, room, self.n, self.k, self.device, self.formats, expected_m=self.expected_m)


class Experts(Gemm):
    """The contiguous layouts."""

    psum: bool
    zeroes_padding: ClassVar[bool] = True  # as the call does by default

    def buffer_rows(self, library: Library) -> int:
        return sum(align(count, self.alignment(library)) for count in self.counts)

    def lay_out(self, counts: Sequence[int], library: Library, weights: Any = None) -> testing.GemmCase:
        alignment = self.alignment(library)
        spare = self.buffer_rows(library) - sum(align(count, alignment) for count in counts)
        options: dict[str, Any] = {"psum": self.psum, "spare_rows": spare, "weights": weights}
        with OURS.settings(False, alignment):
            return testing.contiguous(
                counts, self.n, self.k, self.device, self.formats, zero_padding=self.zeroes_padding, **options
            )

    def draw(self) -> testing.GemmCase:
        return self.lay_out(self.counts, OURS)


@dataclass(frozen=True)
class Contiguous(Experts):
    groups: int
    m: int  # rows of each group
    n: int
    k: int
    psum: bool = False

    @property
    def label(self) -> str:
        return f"{self.groups} of {self.m} x {self.n} x {self.k}{' psum' * self.psum}"

    @property
    def counts(self) -> list[int]:
        return [self.m] * self.groups


@dataclass(frozen=True)
class Routed(Experts):
    """MoE as vLLM 0.35 lays it out. It sends prefix sums for FP8 on Hopper, and otherwise an expert for each row."""

    zeroes_padding: ClassVar[bool] = False  # as under the plugins

    tokens: int
    top_k: int
    experts: int
    n: int
    k: int
    psum: bool = False
    fp4: bool = False

    @property
    def label(self) -> str:
        kind = ("psum" if self.psum else "index") + " fp4" * self.fp4
        return f"{self.tokens} top-{self.top_k} x {self.n} x {self.k} {kind}"

    @cached_property
    def counts(self) -> list[int]:
        draw = random.Random(0)
        chosen = [expert for _ in range(self.tokens) for expert in draw.sample(range(self.experts), self.top_k)]
        return torch.tensor(chosen).bincount(minlength=self.experts).tolist()

    @property
    def formats(self) -> testing.Formats:
        return testing.FORMATS["mxfp4" if self.fp4 else "float32"]

    def alignment(self, library: Library) -> int:
        expected_m = ceil_div(self.tokens * self.top_k, self.experts)
        return int(min(library.module.get_theoretical_mk_alignment_for_contiguous_layout(expected_m), 128))

    def buffer_rows(self, library: Library) -> int:
        """vLLM leaves room for every row to go to an expert of its own."""
        routed, alignment = self.tokens * self.top_k, self.alignment(library)
        return align(routed + min(routed, self.experts) * (alignment - 1), alignment)

    def _routed_otherwise(self, shift: int, library: Library) -> testing.GemmCase:
        """The experts already take gigabytes, so other experts stand in for other copies."""
        case = self.lay_out(torch.tensor(self.counts).roll(shift).tolist(), library, self.original.b)
        return self.with_scales_for_the_peer(case)

    def copy(self, index: int) -> testing.GemmCase:
        return self._routed_otherwise(index, OURS)

    def adapt(self, case: testing.GemmCase, library: Library) -> testing.GemmCase:
        if self.alignment(library) != self.alignment(OURS):
            case = self._routed_otherwise([each is case for each in self.copies].index(True), library)
        if library != OURS:  # vLLM leaves DeepGEMM its default, and older versions lack the argument
            case = replace(case, options={k: v for k, v in case.options.items() if k != "ensure_zero_padding"})
        return super().adapt(case, library)


@dataclass(frozen=True)
class Einsum(Gemm):
    """bhr,hdr->bhd, with vLLM's strides."""

    tokens: int
    groups: int
    n: int
    k: int

    @property
    def label(self) -> str:
        return f"{self.groups} of {self.tokens} x {self.n} x {self.k}"

    @property
    def counts(self) -> list[int]:
        return [self.tokens] * self.groups

    def draw(self) -> testing.GemmCase:
        return testing.einsum(self.tokens, self.groups, self.n, self.k, self.device)


def dense(ms: Iterable[int], shapes: Sequence[Shape], packed: bool = False) -> list[Benchmark]:
    return [Dense(m, n, k, packed) for m in ms for n, k in shapes]


def sweep(ms: Sequence[int], shapes: Sequence[Shape]) -> list[Benchmark]:
    return [Dense(m, n, k) for n, k in shapes for m in ms]


FAMILIES: dict[str, Callable[[], list[Benchmark]]] = {
    "decode": lambda: dense((1, 16), WEIGHT_SHAPES),
    "between": lambda: dense((32, 64), WEIGHT_SHAPES),
    "batch": lambda: dense((128,), WEIGHT_SHAPES),
    "prefill": lambda: dense((4096,), WEIGHT_SHAPES),
    "narrow": lambda: dense((1, 16, 128), NARROW_SHAPES),
    "packed": lambda: dense((1, 16, 128, 4096), EXPERT_SHAPES, packed=True),
    "masked-decode": lambda: [Masked(32, rows, n, k) for rows in (4, 20) for n, k in EXPERT_SHAPES],
    "masked-batch": lambda: [Masked(8, 192, n, k) for n, k in EXPERT_SHAPES],
    "contiguous": lambda: [Contiguous(8, 2048, n, k) for n, k in EXPERT_SHAPES],
    "moe-decode": lambda: [
        *(Routed(tokens, 8, 256, 4096, 7168, psum=psum) for psum in (True, False) for tokens in (1, 16)),
        Routed(16, 6, 256, 4096, 4096, fp4=True),
    ],
    "einsum": lambda: [Einsum(tokens, 8, 1024, 4096) for tokens in (1, 16, 4096)],
}
