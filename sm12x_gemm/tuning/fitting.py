"""Fits the constants of the operations' cost models to timings. It needs no GPU.

The unknowns are the logarithms of factors on a profile's own constants, so all stay positive. Each is pulled gently
towards a factor of 1, which is what a constant keeps if the timings say nothing about it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import exp, log
from statistics import fmean, median

import torch
from torch import Tensor

from ..base.gpus import Gpu
from ..core import costs
from ..core.plan import Plan
from ..core.problem import Problem

# All of these are natural logarithms of ratios.
MISFIT = 0.04  # how far the model is expected to miss a timing. One that it misses by more counts for less
COST_SPREAD, RATE_SPREAD = (
    0.7,
    3.0,
)  # how far a card may lie from its profile. Emulation moves the MMA rate most
MAX_CHANGE = log(16)
NUDGE, SETTLED = 1e-3, 3e-3  # the step of a numerical derivative, and the largest change that ends the search

# An error that all plans of a problem share changes no ranking, so this share of it is forgiven.
FORGIVEN_SHARE = 0.7
MAX_STEPS = 25
DAMPINGS = (0, 3, 30, 300, 3000, 30000)


@dataclass(frozen=True, slots=True)
class Timing:
    problem: Problem
    plan: Plan
    microseconds: float


def _errors(gpu: Gpu, timings: Sequence[Timing]) -> list[float]:
    return [log(costs.estimate(each.plan, each.problem, gpu) / each.microseconds) for each in timings]


def mean_error(gpu: Gpu, timings: Sequence[Timing]) -> float:
    """By what share the estimates for `gpu` miss the timings, as a geometric mean."""
    return exp(fmean(map(abs, _errors(gpu, timings)))) - 1


def _scaled(gpu: Gpu, changes: Tensor) -> Gpu:
    """`gpu` with other figures. `changes` has an element for the MMA rate, and then one for each constant."""
    (rate, *factors), constants = changes.exp().tolist(), costs.all_in_force(gpu)
    scaled = {name: value * factor for (name, value), factor in zip(constants.items(), factors, strict=True)}
    return replace(costs.changed(gpu, scaled), fp8_tflops=gpu.fp8_tflops * rate)


def fit(gpu: Gpu, timings: Sequence[Timing]) -> Gpu:
    """`gpu` with the MMA rate and the costs that explain the timings best. Its bandwidth is taken as measured.

    The method is Levenberg and Marquardt's, with Cauchy's loss so that a disturbed timing does little harm.
    """
    if not timings or not all(0 < each.microseconds < float("inf") for each in timings):
        came = [each.microseconds for each in timings]
        raise ValueError(f"fit: timings has the times {came}, but needs at least one, and all positive and finite.")
    by_problem: dict[Problem, list[Timing]] = {}
    for each in timings:
        by_problem.setdefault(each.problem, []).append(each)
    pull = torch.tensor([RATE_SPREAD, *(COST_SPREAD for _ in costs.all_defaults())], dtype=torch.float64) ** -2

    def misses(changes: Tensor) -> Tensor:
        candidate, found = _scaled(gpu, changes), []
        for rivals in by_problem.values():
            errors = _errors(candidate, rivals)
            # Not the mean, through which one disturbed timing would disturb its rivals.
            forgiven = FORGIVEN_SHARE * median(errors)
            found += [(error - forgiven) / MISFIT for error in errors]
        return torch.tensor(found, dtype=torch.float64)

    def loss(changes: Tensor) -> float:
        return float(misses(changes).square().log1p().sum() + (pull * changes.square()).sum())

    changes, unit = torch.zeros_like(pull), torch.eye(len(pull), dtype=torch.float64)
    for _ in range(MAX_STEPS):
        now = misses(changes)
        slopes = torch.stack([misses(changes + NUDGE * along) - now for along in unit]) / NUDGE
        weighted = slopes / (1 + now.square())
        curvature, gradient = weighted @ slopes.T + pull.diag(), weighted @ now + pull * changes
        steps = [torch.linalg.solve(curvature + damping * unit, gradient) for damping in DAMPINGS]
        best = min((changes, *((changes - step).clamp(-MAX_CHANGE, MAX_CHANGE) for step in steps)), key=loss)
        moved, changes = float((best - changes).abs().max()), best
        if moved < SETTLED:
            break
    return _scaled(gpu, changes)
