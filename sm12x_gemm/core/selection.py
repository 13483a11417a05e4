"""Which plans a device runs: those asked for, tuned or planned, as far as it can launch and load them."""

from collections.abc import Callable, Iterable

from ..base.environment import environment
from ..base.gpus import Gpu
from . import planner, tuned_plans
from .plan import Plan
from .problem import Problem
from .runtime import Runtime


def _usable(plans_for: Callable[[Gpu], Iterable[Plan]], gpu: Gpu, runtime: Runtime) -> list[Plan]:
    """The plans for `gpu`. A plan that cannot run is replaced by those of the uncalibrated or the clamped card."""
    usable, fallbacks = [], []
    for plan in plans_for(gpu):
        if gpu.is_calibrated and environment().no_compile and not runtime.is_built(plan):
            fallbacks.append(gpu.uncalibrated)
        elif not runtime.can_launch(plan) and runtime.clamped(gpu) != gpu:
            fallbacks.append(runtime.clamped(gpu))
        else:
            usable.append(plan)
    return usable + [plan for profile in dict.fromkeys(fallbacks) for plan in _usable(plans_for, profile, runtime)]


def requested(problem: Problem, runtime: Runtime) -> Plan | None:
    """The plan that `planner.forced` or the environment asks for, if either does."""
    plan = planner.requested(problem, runtime.gpu)
    if plan and not runtime.can_launch(plan):
        return planner.requested(problem, runtime.clamped(runtime.gpu))
    return plan


def planned(problem: Problem, runtime: Runtime) -> Plan:
    """The planner's choice, whatever has been tuned."""
    return _usable(lambda gpu: [planner.plan(problem, gpu)], runtime.gpu, runtime)[0]


def best(problem: Problem, runtime: Runtime) -> Plan:
    """The tuned plan, or else the planner's."""
    tuned = tuned_plans.tuned(problem, runtime.gpu)
    return tuned if tuned and runtime.can_launch(tuned) else planned(problem, runtime)


def for_every_m(problem: Problem, runtime: Runtime) -> list[Plan]:
    """Every plan that `best` can return for `problem` at any number of rows, and the helpers that those need."""
    defaults = _usable(lambda gpu: planner.all_plans(problem, gpu), runtime.gpu, runtime)
    return list(dict.fromkeys((*defaults, *filter(runtime.can_launch, tuned_plans.all_tuned(problem, runtime.gpu)))))
