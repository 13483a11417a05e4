"""Calibration: measures the card, times the trials, fits the cost model, and tries the plans that result.

All work on the GPU is done in steps. The caller says how to take one, so that the report can outlive one that faults.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import geometric_mean
from typing import Any

import torch

from ..base.environment import PREFIX, environment
from ..base.gpus import Gpu
from ..bench import roofline, timing
from ..core import build, costs, planner
from ..core.calibration import Calibration
from ..core.plan import Plan
from ..core.problem import Problem
from ..core.runtime import runtime_for
from . import fitting, trials, tuner
from .fitting import Timing
from .trials import label

ROUNDS = 5
# The calibrated plans' mean speed-up must be at least this. Under 1, since equal plans differ by the noise of a timing.
LEAST_SPEEDUP = 0.99

# step(name, function, *arguments) gives the function's result, or None if it failed and the work should go on.
Step = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Comparison:
    problem: Problem
    default_us: float
    calibrated_us: float


@dataclass
class Result:
    gpu: Gpu  # the calibrated profile
    timings: list[Timing]
    comparisons: list[Comparison] = field(default_factory=list)
    wrong: dict[Plan, str] = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        ratios = [each.default_us / each.calibrated_us for each in self.comparisons]
        return geometric_mean(ratios) if ratios else None

    def lines(self) -> Iterator[str]:
        before, after = self.gpu.uncalibrated, self.gpu
        yield f"{'figure':28}{'default':>10}{'calibrated':>12}"
        figures = [(name, getattr(before, name), getattr(after, name)) for name in ("read_gb_s", "l2_mb", "fp8_tflops")]
        fitted = costs.all_in_force(after)
        figures += [(name, old, fitted[name]) for name, old in costs.all_in_force(before).items()]
        yield from (f"{name:28}{old:10.4g}{new:12.4g}" for name, old, new in figures)
        errors = "".join(
            f"{fitting.mean_error(gpu, self.timings):{width}.1%}" for gpu, width in ((before, 10), (after, 12))
        )
        yield f"{f'mean error of {len(self.timings)} estimates':28}{errors}"
        if self.speedup:
            yield f"\n{'not seen by the fit, us':28}{'default':>10}{'calibrated':>12}"
            yield from (f"{label(c.problem):28}{c.default_us:10.1f}{c.calibrated_us:12.1f}" for c in self.comparisons)
            yield f"The calibrated plans run at {self.speedup:.3f} times the speed of the default ones."


def require_plain_settings(command: str, *also: str) -> None:
    """Refuses the variables under which other kernels or fewer SMs would be timed than the command says."""
    for name in ("batch_invariant", "num_sms", "kernel", "tile", "stages", "split", *also):
        if getattr(environment(), name):
            theirs = " or an engine's own switch for it" if name == "batch_invariant" else ""
            raise ValueError(f"{PREFIX}{name.upper()}{theirs} is set, but {command} needs the default. Unset it.")
    if environment().pdl is not None:
        raise ValueError(f"{PREFIX}PDL is set, but {command} turns PDL on and off itself. Unset it.")


def _measure_card(device: torch.device) -> tuple[Gpu, Calibration]:
    """The card's profile as it is, and a calibration of it with only the figures that need no fit."""
    runtime = runtime_for(device)
    runtime.build_probes()
    build.build_all([roofline.reader_source(runtime.card.arch)])
    profile = runtime.clamped(runtime.profile)
    measured = replace(
        profile, read_gb_s=roofline.measure_read_gb_s(device), l2_mb=max(1, runtime.device.l2_bytes >> 20)
    )
    return profile, Calibration.of(measured, runtime.device.name)


def _compile(device: torch.device, needed: Iterable[Plan], jobs: int | None) -> None:
    target = runtime_for(device).target
    build.build_all((plan.source(target) for plan in needed), jobs, progress=True)


def _time(
    device: torch.device, gpu: Gpu, problem: Problem, rivals: Sequence[Plan]
) -> tuple[list[Timing], dict[Plan, str]]:
    """The timings of the plans that are right, and what is wrong with the others."""
    benchmark, checks = tuner.benchmark_for(problem, device), tuner.Result()
    # How much a kernel prefetches follows the bandwidth, so they are timed as they will run.
    with runtime_for(device).planning_with(gpu):
        right = [plan for plan in rivals if checks.is_right(benchmark, plan)]
        times = tuner.microseconds(benchmark, right, ROUNDS) if right else []
    return [Timing(problem, plan, us) for plan, us in zip(right, times, strict=True)], checks.wrong


def _compare(device: torch.device, gpu: Gpu, problem: Problem) -> tuple[Comparison, dict[Plan, str]]:
    benchmark, checks, graphs = tuner.benchmark_for(problem, device), tuner.Result(), []
    for profile in (gpu.uncalibrated, gpu):
        plan = planner.plan(problem, profile)
        # The plan is forced, since a tuned plan would otherwise take the place of both.
        with runtime_for(device).planning_with(profile), planner.forced(plan):
            checks.is_right(benchmark, plan)
            graphs.append(benchmark.graph(pdl=True))
    default_us, calibrated_us = (time / benchmark.graph_length for time in timing.race(graphs))
    return Comparison(problem, default_us, calibrated_us), checks.wrong


def calibrate(device: torch.device, step: Step, jobs: int | None = None) -> Result | None:
    """Calibrates the card. The result is None if so many steps failed that there is nothing to fit."""
    if not (card := step("measuring the bandwidth", _measure_card, device)):
        return None
    profile, measured = card
    start = measured.applied_to(profile)
    wanted = trials.trials(start)
    step("compiling the trials", _compile, device, [plan for rivals in wanted.values() for plan in rivals], jobs)
    timings: list[Timing] = []
    wrong: dict[Plan, str] = {}
    for problem, rivals in wanted.items():
        if timed := step(f"timing {label(problem)}", _time, device, start, problem, rivals):
            timings += timed[0]
            wrong |= timed[1]
    if not timings:
        return None

    result = Result(fitting.fit(start, timings), timings, wrong=wrong)
    chosen = [planner.plan(problem, gpu) for problem in trials.UNSEEN for gpu in (profile, result.gpu)]
    step("compiling the plans to compare", _compile, device, chosen, jobs)
    for problem in trials.UNSEEN:
        if compared := step(f"comparing at {label(problem)}", _compare, device, result.gpu, problem):
            result.comparisons.append(compared[0])
            result.wrong |= compared[1]
    return result
