"""Which linear layers are tuned, over which ranges of rows, and on which operands."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from ..base.formats import Quantising
from ..base.gpus import Gpu
from ..bench.benchmark import Benchmark
from ..bench.linear import Linear
from ..ops.linear.problem import LinearProblem
from ..ops.matmul.matrix import Matrix
from ..ops.moe.problem import MoeProblem
from ..weights.schemes import Scheme
from . import tuner


def format_of(matrix: Matrix) -> Scheme:
    return Scheme(matrix.type, matrix.scales, zeros=matrix.zeros)


def has_usual_scales(problem: LinearProblem | MoeProblem) -> bool:
    """Whether the scales of the problem are contiguous, as those of the timed cases are."""
    return problem.whole_scales == problem.matrix.could_have_whole_scales


@dataclass(frozen=True)
class _ForProblem(Linear):
    problem: LinearProblem = field(kw_only=True)

    @property
    def weight_format(self) -> Scheme:
        return format_of(self.problem.matrix)


@tuner.can_tune.register
def _can_tune(problem: LinearProblem) -> bool:
    is_plain = problem.matrix.x_type == problem.out_type == "bf16" and problem.aligned
    return is_plain and not problem.invariant and has_usual_scales(problem)


@tuner.benchmark_for.register
def _benchmark_for(problem: LinearProblem, device: torch.device) -> Benchmark:
    quantises: Quantising = "prefill" if problem.only_few else False
    return _ForProblem(
        problem.m, problem.matrix.n, problem.matrix.k, quantize_input=quantises, problem=problem, device=device
    )


@tuner.spans.register
def _spans(problem: LinearProblem, max_m: int, gpu: Gpu) -> Iterator[tuner.Span]:
    """Rows beyond the crossing are another problem's, so the last range may end early."""
    most = problem.most_rows(gpu)
    for span in tuner.doubling(problem, 1, min(max_m, most)):
        top = min(span.top.m, most)
        yield tuner.Span(replace(problem, m=top), range(span.rows[0], top + 1))
