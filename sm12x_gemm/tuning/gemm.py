"""Which GEMMs are tuned, over which ranges of rows, and on which operands."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from .. import testing
from ..base.gpus import Gpu
from ..base.settings import get_theoretical_mk_alignment_for_contiguous_layout
from ..bench.benchmark import Benchmark
from ..bench.gemm import Gemm, Routed
from ..bench.libraries import Library
from ..bench.linear import Linear
from ..ops.gemm.plan import is_contiguous
from ..ops.gemm.problem import GemmProblem
from . import tuner
from .tuner import Span, doubling

MAX_MASKED_ROWS = 256  # the layout is for decoding
TOP_K = 8  # experts for each token, in nearly every model


@tuner.can_tune.register
def _can_tune(problem: GemmProblem) -> bool:
    """A tuned GEMM has FP8 activations and a plain bf16 output, as serving sends and as the timed cases have."""
    plain = GemmProblem(1, 1, 1)
    return (
        problem.sfa is not None
        and problem.sfb is not None
        and (problem.sfa.depth, problem.sfb.depth) == (128, 32 if problem.b_type == "e2m1" else 128)
        and (problem.sfa.rows, problem.sfb.rows) in ((1, 1), (1, 128))
        and all(getattr(problem, name) == getattr(plain, name) for name in ("out_type", "accumulate", "aligned"))
        and (problem.grouping != "batched" or problem.b_type != "e2m1")  # one recipe cannot describe that
        and problem.k > 0
        and not (problem.invariant or problem.needs_tiles or problem.heads or problem.quantises)
    )


def _live_rows(problem: GemmProblem) -> int:
    """The real rows of a contiguous layout, whose clients leave room to pad every expert that could have a row."""
    return max(problem.m // problem.alignment, problem.m - problem.groups * (problem.alignment - 1))


@tuner.spans.register
def _spans(problem: GemmProblem, max_m: int, gpu: Gpu) -> Iterator[Span]:
    if not is_contiguous(problem):
        yield from doubling(problem, 1, min(max_m, MAX_MASKED_ROWS) if problem.grouping == "masked" else max_m)
        return
    routed = max_m * min(TOP_K, problem.groups)
    # Clients ask the library for the alignment that suits each step's rows.
    preferred = partial(get_theoretical_mk_alignment_for_contiguous_layout, num_groups=problem.groups)
    for alignment in sorted({preferred(1 << power) for power in range(routed.bit_length())}):
        most = routed + min(routed, problem.groups) * (alignment - 1)
        for span in doubling(replace(problem, alignment=alignment), alignment, most):
            if preferred(_live_rows(span.lower[-1])) <= alignment <= preferred(_live_rows(span.top)):
                yield span


@dataclass(frozen=True)
class _InFormats(Gemm):
    problem: GemmProblem = field(kw_only=True)

    @property
    def formats(self) -> testing.Formats:
        return testing.Formats(self.problem.sfa, self.problem.sfb, self.problem.b_type)


@dataclass(frozen=True)
class _Contiguous(_InFormats, Routed):
    def alignment(self, library: Library) -> int:
        return self.problem.alignment

    def buffer_rows(self, library: Library) -> int:
        return self.problem.m


@dataclass(frozen=True)
class _EqualGroups(_InFormats):
    """A dense, batched or masked GEMM with m rows in every group."""

    n: int
    k: int

    @property
    def counts(self) -> list[int]:
        return [self.problem.m] * self.problem.groups

    def draw(self) -> testing.GemmCase:
        m, groups, rest = self.problem.m, self.problem.groups, (self.n, self.k, self.device, self.formats)
        if self.problem.grouping == "masked":
            return testing.masked(self.counts, m, *rest)
        return testing.dense(m, *rest) if self.problem.grouping == "dense" else testing.einsum(m, groups, *rest)


@tuner.benchmark_for.register
def _benchmark_for(problem: GemmProblem, device: torch.device) -> Benchmark:
    if problem.whole_rows:  # only `linear` sends these
        return Linear(problem.m, problem.n, problem.k, "fp8-rows", True, device=device)
    if not is_contiguous(problem):
        return _EqualGroups(problem.n, problem.k, problem=problem, device=device)
    live, psum = _live_rows(problem), problem.grouping == "psum"
    return _Contiguous(live, 1, problem.groups, problem.n, problem.k, psum, problem=problem, device=device)
