"""Which halves of expert layers are tuned, and on which operands."""

from dataclasses import dataclass, field

import torch

from ..bench.benchmark import Benchmark
from ..bench.moe import Moe
from ..ops.matmul.activation import rows_of_a_column
from ..ops.moe.problem import MoeProblem
from ..weights.schemes import Scheme
from . import tuner
from .linear import format_of, has_usual_scales


@dataclass(frozen=True)
class _ForProblem(Moe):
    problem: MoeProblem = field(kw_only=True)

    @property
    def weight_format(self) -> Scheme:
        return format_of(self.problem.matrix)


@tuner.can_tune.register
def _can_tune(problem: MoeProblem) -> bool:
    matrix = problem.matrix
    # The timed layer's other half gets the same format, and the call refuses rows of one packed word.
    other_k = matrix.n // rows_of_a_column(problem.activation)
    if matrix.scales and matrix.scales.type == "packed" and other_k <= 128:
        return False
    return not problem.invariant and matrix.x_type == "bf16" and has_usual_scales(problem)


@tuner.benchmark_for.register
def _benchmark_for(problem: MoeProblem, device: torch.device) -> Benchmark:
    n, k = problem.matrix.n, problem.matrix.k
    hidden, width = (k, n // rows_of_a_column(problem.activation)) if problem.activation else (n, k)
    sizes = problem.m, problem.experts, problem.top_k, hidden, width
    activation = problem.activation or "silu"
    return _ForProblem(*sizes, quantize_input=problem.quantised, activation=activation, problem=problem, device=device)
