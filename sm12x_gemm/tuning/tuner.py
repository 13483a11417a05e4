"""Times a problem's candidate plans against the planner's own choice.

An operation whose problem is tunable registers `benchmark_for`, and may register `can_tune` and `spans`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch
from typing import Any

import torch

from .. import testing
from ..base.gpus import Gpu
from ..bench import timing
from ..bench.benchmark import Benchmark
from ..core import planner
from ..core.plan import Plan
from ..core.problem import Problem

SCREENING_ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Span:
    """A range of m that gets one plan: the fastest at its top, for as far down as it beats the default."""

    top: Any  # the tunable Problem at the largest m of the range
    rows: range

    @property
    def lower(self) -> list[Any]:
        """The smaller problems on which the winner is timed again, the largest first."""
        points = {self.rows[len(self.rows) // 2], self.rows[0]} - {self.top.m}
        return [replace(self.top, m=m) for m in sorted(points, reverse=True)]

    def plans(self, gpu: Gpu) -> list[Plan]:
        return [*planner.candidates(self.top, gpu), *(planner.plan(problem, gpu) for problem in self.lower)]


def doubling(problem: Any, step: int, max_m: int) -> Iterator[Span]:
    """Ranges of 1 to 8 steps, 9 to 16, 17 to 32 and so on."""
    below, top = 0, 8 * step
    while below < max_m:
        yield Span(replace(problem, m=top), range(below + step, top + 1, step))
        below, top = top, 2 * top


@singledispatch
def can_tune(problem: Problem) -> bool:
    return problem.is_tunable and problem != problem.batch_invariant()


@singledispatch
def spans(problem: Problem, max_m: int, gpu: Gpu) -> Iterator[Span]:
    """The ranges that are tuned apart, for steps of up to `max_m` tokens."""
    return doubling(problem, 1, max_m)


@singledispatch
def benchmark_for(problem: Problem, device: torch.device) -> Benchmark:
    """A benchmark whose call has a launch for `problem`."""
    raise NotImplementedError(f"no benchmark is registered for {type(problem).__name__}")


def microseconds(benchmark: Benchmark, rivals: Sequence[Plan], rounds: int = timing.ROUNDS) -> list[float]:
    graphs = []
    for plan in rivals:
        with planner.forced(plan):
            graphs.append(benchmark.graph(pdl=True))
    return [time / benchmark.graph_length for time in timing.race(graphs, rounds)]


@dataclass
class Result:
    """What tuning found for one range of m. The times are at its top, and `plan` is None if the default stays."""

    default_us: float = 0
    tuned_us: float = 0
    plan: Plan | None = None
    from_m: int = 0
    wrong: dict[Plan, str] = field(default_factory=dict)

    def is_right(self, benchmark: Benchmark, plan: Plan) -> bool:
        try:
            with planner.forced(plan):
                benchmark.check(pdl=True)
        except testing.Mismatch as error:
            self.wrong[plan] = str(error)
        return plan not in self.wrong


def tune(span: Span, gpu: Gpu, device: torch.device) -> Result:
    problem, result = span.top, Result()
    benchmark, default = benchmark_for(problem, device), planner.plan(problem, gpu)
    right = [plan for plan in planner.candidates(problem, gpu) if result.is_right(benchmark, plan)]
    screened = microseconds(benchmark, right, SCREENING_ROUNDS) if right else []
    best = right[screened.index(min(screened))] if right else default
    # The fastest of many is partly the luckiest, so it must win again on its own.
    result.default_us, best_us = microseconds(benchmark, (default, best))
    result.tuned_us = result.default_us
    if best == default or best_us > planner.WORTHWHILE * result.default_us:
        return result
    result.plan, result.tuned_us, result.from_m = best, best_us, problem.m
    for smaller in span.lower:
        if best not in planner.possible(smaller, gpu):
            break  # forcing the plan would run and time the default instead
        benchmark, default = benchmark_for(smaller, device), planner.plan(smaller, gpu)
        if not result.is_right(benchmark, best):
            return replace(result, plan=None, tuned_us=result.default_us)
        if best != default:
            default_us, best_us = microseconds(benchmark, (default, best))
            if best_us > default_us:
                break
        result.from_m = smaller.m
    return result
