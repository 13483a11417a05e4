"""Loads kernels before the calls that need them, so that none is compiled while requests wait."""

from collections.abc import Callable, Iterable

from ..base.environment import environment
from ..base.gpus import Gpu
from . import manifest, selection
from .plan import Plan
from .problem import Problem
from .runtime import Runtime

# A server adds a function that tells which other problems follow when one is met. The first call of a problem then
# loads the kernels of all these, for every M.
predictors: list[Callable[[Problem, Gpu], Iterable[Problem]]] = []


def _load_for_every_m(problem: Problem, runtime: Runtime) -> Plan:
    if (shape := problem.for_any_m()) not in runtime.warm:
        runtime.load_all(selection.for_every_m(problem, runtime))
        runtime.warm[shape] = selection.planned(shape, runtime)
    return runtime.warm[shape]


def load(problem: Problem, runtime: Runtime) -> Plan:
    """Records `problem` and loads its kernels for every M, or the one that is forced. Returns one of their plans."""
    manifest.record(problem)
    if plan := selection.requested(problem, runtime):
        runtime.function(plan)
    return plan or _load_for_every_m(problem, runtime)


def load_predicted(problem: Problem, runtime: Runtime) -> None:
    """In a server, loads the kernels of `problem` and of the problems that will follow it."""
    if predictors and not environment().no_compile and not selection.requested(problem, runtime):
        for each in (problem, *(later for predict in predictors for later in predict(problem, runtime.gpu))):
            _load_for_every_m(each, runtime)
