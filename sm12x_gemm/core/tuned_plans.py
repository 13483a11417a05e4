"""The plans that `sm12x-gemm tune` found faster than the planner's, and the file that holds them.

The file only ever selects among `planner.possible`: nothing in it reaches a kernel's source.
"""

import json
import warnings
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

from ..base.gpus import Gpu
from . import planner, stored
from .plan import Plan
from .problem import Problem
from .results_file import ResultsFile


@dataclass(frozen=True, slots=True)
class Choice:
    """The plan for `problem` on one card, from `from_m` rows up to the problem's own."""

    gpu: str
    problem: Any  # a Problem that is tunable
    from_m: int
    plan: dict[str, Any]

    @property
    def key(self) -> tuple[str, Problem]:
        return self.gpu, self.problem

    @property
    def subject(self) -> tuple[str, Problem]:
        return self.gpu, self.problem.for_any_m()

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"problem": stored.problem_to_json(self.problem)}

    def covers(self, problem: Any) -> bool:
        return bool(self.from_m <= problem.m <= self.problem.m and replace(problem, m=self.problem.m) == self.problem)


def plan_to_json(plan: Plan) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(json.dumps({"kernel": plan.kernel, **asdict(plan)}))
    return fields


def _choice_from_json(entry: object) -> Choice:
    if not (isinstance(entry, dict) and isinstance(entry.get("gpu"), str) and isinstance(entry.get("plan"), dict)):
        raise ValueError('it must be an object with a "gpu" name, a "problem", a "from_m" and a "plan" object')
    problem = stored.problem_from_json(entry.get("problem"))
    if not problem.is_tunable:
        raise ValueError(f"problems of the kind {problem.kind} are not tuned")
    if requirement := problem.unmet_requirement():
        raise ValueError(requirement)
    return Choice(entry["gpu"], problem, stored.decode(int, entry.get("from_m"), "from_m"), entry["plan"])


FILE = ResultsFile("tuning", "choice", "untuned", _choice_from_json)


def _choices(problem: Problem, gpu: Gpu) -> list[Choice]:
    # A plan that is chosen by the number of rows would make a row's bits depend on that number.
    if not problem.is_tunable or problem == problem.batch_invariant():
        return []
    by_subject = FILE.in_force()
    if not by_subject:
        return []
    shape = problem.for_any_m()
    return [choice for name in gpu.names_in_tuning_files for choice in by_subject.get((name, shape), [])]


@lru_cache(maxsize=1024)
def _plan_stored_as(text: str, problem: Problem, gpu: Gpu) -> Plan | None:
    fields = json.loads(text)
    kernel = fields.pop("kernel", None)
    offered = planner.possible(problem, gpu)
    return next((plan for plan in offered if stored.is_stored_as(plan, fields) and plan.kernel == kernel), None)


@lru_cache(maxsize=1024)
def _can_run(plan: Plan, problem: Problem, gpu: Gpu) -> bool:
    return plan in planner.possible(problem, gpu)


def _offered(choice: Choice, problem: Any, gpu: Gpu) -> Plan | None:
    """The choice's plan, if it can run `problem`. The range of rows comes from a file, so it proves nothing."""
    plan = _plan_stored_as(json.dumps(choice.plan), choice.problem, gpu)
    if plan and _can_run(plan, problem, gpu):
        return plan
    rows = f" at every size from {choice.from_m} to {choice.problem.m} rows" if plan else ""
    warnings.warn(
        f"{FILE.path()} holds a plan for {problem.describe()} that this release does not offer{rows}, so it is "
        "passed over. Run `sm12x-gemm tune` again.",
        stacklevel=1,
    )
    return None


def tuned(problem: Problem, gpu: Gpu) -> Plan | None:
    """The stored plan for `problem` on `gpu`, if there is one."""
    stored_plans = (_offered(choice, problem, gpu) for choice in _choices(problem, gpu) if choice.covers(problem))
    return next(filter(None, stored_plans), None)


def all_tuned(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Every plan that `tuned` can return for `problem` at any m."""
    return [plan for choice in _choices(problem, gpu) if (plan := _offered(choice, choice.problem, gpu))]
