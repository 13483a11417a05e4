"""Learns a call's problems from its real checks, with nothing built or launched. Its tensors may be meta tensors."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from ..base.gpus import Gpu
from .problem import Problem


@dataclass(frozen=True, slots=True)
class Survey:
    gpu: Gpu
    problems: dict[Problem, None] = field(default_factory=dict)  # an ordered set


# Each thread has its own, so the calls of other threads launch as usual during a survey.
current: ContextVar[Survey | None] = ContextVar("survey", default=None)


def problems_of(call: Callable[[], object], gpu: Gpu) -> list[Problem]:
    """The problems that the library's calls in `call` have on `gpu` at any number of rows. A refusal is raised."""
    token = current.set(survey := Survey(gpu))
    try:
        with torch.no_grad():
            call()
    finally:
        current.reset(token)
    return list(survey.problems)
