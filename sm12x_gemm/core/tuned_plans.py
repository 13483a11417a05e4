"""The plans that `sm12x-gemm tune` found faster than the planner's, and the file that holds them.

The file only ever selects among `planner.possible`: nothing in it reaches a kernel's source.
"""

import json
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..base.environment import environment
from ..base.gpus import Gpu
from ..jit.cache import locked, write_atomically
from . import build, planner, stored
from .plan import Plan
from .problem import Problem

VERSION = 1


@dataclass(frozen=True, slots=True)
class Choice:
    """The plan for `problem` on one card, from `from_m` rows up to the problem's own."""

    gpu: str
    problem: Any  # a Problem that is tunable
    from_m: int
    plan: dict[str, Any]

    @property
    def subject(self) -> tuple[str, Problem]:
        return self.gpu, self.problem.for_any_m()

    def covers(self, problem: Any) -> bool:
        return bool(self.from_m <= problem.m <= self.problem.m and replace(problem, m=self.problem.m) == self.problem)


# By card and problem, the new choice, or None to go back to the default.
Changes = dict[tuple[str, Problem], Choice | None]


def plan_to_json(plan: Plan) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(json.dumps({"kernel": plan.kernel, **asdict(plan)}))
    return fields


def path() -> Path | None:
    folder = build.cache_dir()
    return environment().tuning or (folder / "tuning.json" if folder else None)


def _choice_from_json(entry: object) -> Choice:
    if not (isinstance(entry, dict) and isinstance(entry.get("gpu"), str) and isinstance(entry.get("plan"), dict)):
        raise ValueError('it must be an object with a "gpu" name, a "problem", a "from_m" and a "plan" object')
    problem = stored.problem_from_json(entry.get("problem"))
    if not problem.is_tunable:
        raise ValueError(f"problems of the kind {problem.kind} are not tuned")
    if requirement := problem.unmet_requirement():
        raise ValueError(requirement)
    return Choice(entry["gpu"], problem, stored.decode(int, entry.get("from_m"), "from_m"), entry["plan"])


def read(file: Path) -> list[Choice]:
    content, where = stored.parse_object(stored.read_text(file), file), str(file)
    try:
        stored.check_version(content, VERSION, "a tuning file")
        if not isinstance(content.get("choices"), list):
            raise ValueError('"choices" must be a list')
        choices = []
        for number, entry in enumerate(content["choices"], 1):
            where = f"{file}, choice {number}"
            choices.append(_choice_from_json(entry))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return choices


def write(file: Path, choices: Iterable[Choice]) -> None:
    entries = [asdict(choice) | {"problem": stored.problem_to_json(choice.problem)} for choice in choices]
    lines = ",\n".join(map(json.dumps, entries))
    write_atomically(file.resolve(), f'{{"version": {VERSION}, "choices": [\n{lines}\n]}}\n'.encode())
    _read_once.cache_clear()


def update(file: Path, changes: Changes) -> None:
    """Applies `changes` to what the file holds now, which another run may have added to."""
    file = file.resolve()
    with locked(file.with_name(f"{file.name}.lock")):
        held: Changes = {(choice.gpu, choice.problem): choice for choice in (read(file) if file.exists() else [])}
        write(file, filter(None, (held | changes).values()))


@lru_cache(maxsize=1)
def _read_once(file: Path | None, named: bool) -> dict[tuple[str, Problem], list[Choice]]:
    """A file that the user named must be good. The default one is like the cache: damage must not stop a server."""
    by_subject: dict[tuple[str, Problem], list[Choice]] = {}
    try:
        for choice in read(file) if file and (named or file.exists()) else []:
            by_subject.setdefault(choice.subject, []).append(choice)
    except (ValueError, OSError) as error:
        if named:
            raise ValueError(f"SM12X_GEMM_TUNING: {error}") from None
        warnings.warn(f"sm12x_gemm is running untuned: {error}", stacklevel=1)
    return by_subject


def in_force() -> dict[tuple[str, Problem], list[Choice]]:
    """The choices of the file that calls read, by card and problem."""
    return _read_once(path(), environment().tuning is not None)


def _choices(problem: Problem, gpu: Gpu) -> list[Choice]:
    # A plan that is chosen by the number of rows would make a row's bits depend on that number.
    if not problem.is_tunable or problem == problem.batch_invariant():
        return []
    by_subject = in_force()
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


def _offered(choice: Choice, gpu: Gpu) -> Plan | None:
    problem = choice.problem
    if plan := _plan_stored_as(json.dumps(choice.plan), problem, gpu):
        return plan
    warnings.warn(
        f"{path()} holds a plan for {problem.describe()} that this release does not offer, so the default is "
        "used. Run `sm12x-gemm tune` again.",
        stacklevel=1,
    )
    return None


def tuned(problem: Problem, gpu: Gpu) -> Plan | None:
    """The stored plan for `problem` on `gpu`, if there is one."""
    return next((_offered(choice, gpu) for choice in _choices(problem, gpu) if choice.covers(problem)), None)


def all_tuned(problem: Problem, gpu: Gpu) -> list[Plan]:
    """Every plan that `tuned` can return for `problem` at any m."""
    return [plan for choice in _choices(problem, gpu) if (plan := _offered(choice, gpu))]
