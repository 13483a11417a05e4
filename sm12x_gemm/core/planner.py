"""From a problem and a GPU's profile to the kernel that runs it. No GPU is needed.

An operation registers `plan` for its problem. It registers the others only where their defaults will not do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import singledispatch

from ..base.gpus import Gpu
from .plan import Plan
from .problem import Problem

# A plan must take at most this share of another's time to count as faster. Less is within the noise of a timing.
WORTHWHILE = 0.97

# The innermost comes last.
forced_plans: list[Plan] = []


@singledispatch
def plan(problem: Problem, gpu: Gpu) -> Plan:
    """The default plan."""
    raise NotImplementedError(f"no planner is registered for {type(problem).__name__}")


@singledispatch
def all_plans(problem: Problem, gpu: Gpu) -> tuple[Plan, ...]:
    """Every default plan that this problem needs at any number of rows: what prewarming builds."""
    return (plan(problem, gpu),)


@singledispatch
def possible(problem: Problem, gpu: Gpu) -> tuple[Plan, ...]:
    """Every plan that can run the problem. A tuning file selects from these."""
    return all_plans(problem, gpu)


@singledispatch
def candidates(problem: Problem, gpu: Gpu) -> tuple[Plan, ...]:
    """The plans that are worth timing, the default among them."""
    return possible(problem, gpu)


@singledispatch
def overridden(problem: Problem, gpu: Gpu) -> Plan | None:
    """The plan that environment variables ask for, if they do."""
    return None


def figures_for(problem: Problem, gpu: Gpu) -> Gpu:
    """The profile to rank plans by. A batch-invariant result must not depend on a measurement either."""
    return gpu.uncalibrated if gpu.is_calibrated and problem == problem.batch_invariant() else gpu


def requested(problem: Problem, gpu: Gpu) -> Plan | None:
    """The plan that `forced` or the environment asks for, if either does."""
    suitable = [each for each in forced_plans if each in possible(problem, gpu)]
    return suitable[-1] if suitable else overridden(problem, gpu)


@contextmanager
def forced(plan: Plan) -> Iterator[None]:
    """Every launch in the process that this plan can run, runs it. Other launches keep theirs. For timing plans."""
    forced_plans.append(plan)
    try:
        yield
    finally:
        forced_plans.pop()
