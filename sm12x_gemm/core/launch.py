"""A launch as an operation describes it, with tensors by name, and as it is kept for repeated calls."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..base import log
from ..base.integers import align
from ..base.settings import state
from ..jit.driver import TensorMapShape
from . import manifest, planner, selection, warm_up
from .arguments import Arguments
from .parameters import POINTER, TENSOR_MAP
from .plan import Plan
from .problem import Problem
from .runtime import Runtime


@dataclass(frozen=True, slots=True)
class Mapped:
    """A tensor map of the tensor with this name, which starts `offset` bytes into it."""

    tensor: str
    shape: TensorMapShape
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Launch:
    """`fields` has a value for each of `plan.parameters`.

    A pointer's is the name of an argument or of a scratch tensor, and a tensor map's is a Mapped. Either may be None.
    """

    plan: Plan
    grid: int
    fields: Mapping[str, Any]


def announce(problem: Problem, arguments: Arguments) -> None:
    """Tells of a problem that this call has at some number of rows, so that manifests and warm-ups cover it."""
    if arguments.survey:
        arguments.survey.problems[problem.for_any_m()] = None
    elif state.compile_only:
        warm_up.load(problem, arguments.runtime)
    else:
        manifest.record(problem)
        warm_up.load_predicted(problem, arguments.runtime)


def choose(problem: Problem, arguments: Arguments) -> Any:
    """Announces `problem`, and returns the plan that runs it: a forced one, else a tuned one, else the default."""
    announce(problem, arguments)
    if arguments.survey:
        return planner.plan(problem, arguments.gpu)
    runtime = arguments.runtime
    if state.compile_only:
        return warm_up.load(problem, runtime)
    plan = selection.requested(problem, runtime) or selection.best(problem, runtime)
    log.debug("%s runs as %s", problem, plan)
    return plan


class BoundLaunch:
    """A launch with its kernel loaded and all but the addresses filled in. It keeps no tensor alive."""

    def __init__(self, launch: Launch, runtime: Runtime, places: Mapping[str, tuple[int, int]]) -> None:
        """`places` tells for each tensor's name which of a call's addresses it lies at, and how many bytes beyond."""
        self.start = runtime.launcher(launch.plan, launch.grid)
        constants = bytearray(align(launch.plan.parameters.size, 8))
        self._pointers, self._maps = [], []
        for offset, kind, value in launch.plan.parameters.locate(launch.fields):
            if kind not in (POINTER, TENSOR_MAP):
                struct.pack_into(kind, constants, offset, value)
            elif isinstance(value, Mapped):
                index, beyond = places[value.tensor]
                words = slice(offset // 8, offset // 8 + 16)
                self._maps.append((words, runtime.tensor_map(value.shape), index, beyond + value.offset))
            elif value is not None:
                self._pointers.append((offset // 8, *places[value]))
        # Held as 8-byte words, an address goes in by one assignment.
        self._words = array("Q", constants)

    def parameters(self, addresses: Sequence[int]) -> bytes:
        filled = self._words[:]
        for word, index, beyond in self._pointers:
            filled[word] = addresses[index] + beyond
        for words, encode, index, beyond in self._maps:
            filled[words] = array("Q", encode(addresses[index] + beyond))
        return filled.tobytes()
