"""A launch as an operation describes it, with tensors by name, and as it is kept for repeated calls."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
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
        # The struct is packed from pieces: its addresses and tensor maps, and the runs of constant bytes between them.
        constants, end = bytearray(align(launch.plan.parameters.size, 8)), 0
        self._pieces: list[Any] = []
        self._pointers, self._maps, layout = [], [], ""
        for offset, kind, value in launch.plan.parameters.locate(launch.fields):
            if kind not in (POINTER, TENSOR_MAP):
                struct.pack_into(kind, constants, offset, value)
            elif value is not None:
                if offset > end:
                    self._pieces.append(bytes(constants[end:offset]))
                    layout += f"{offset - end}s"
                if isinstance(value, Mapped):
                    (index, beyond), encode = places[value.tensor], runtime.tensor_map(value.shape)
                    self._maps.append((len(self._pieces), encode, index, beyond + value.offset))
                else:
                    self._pointers.append((len(self._pieces), *places[value]))
                self._pieces.append(None)
                layout += kind
                end = offset + struct.calcsize(kind)
        self._pieces.append(bytes(constants[end:]))
        self._pack = struct.Struct(f"{layout}{len(constants) - end}s").pack
        # Most pointers are a call's address as it is. Those are picked from behind the pieces, with no loop in Python.
        plain = {piece: len(self._pieces) + index for piece, index, beyond in self._pointers if not beyond}
        self._pick = itemgetter(*[plain.get(piece, piece) for piece in range(len(self._pieces))])
        self._pointers = [pointer for pointer in self._pointers if pointer[0] not in plain]

    def parameters(self, addresses: list[int]) -> bytes:
        pieces = self._pieces + addresses
        for piece, index, beyond in self._pointers:
            pieces[piece] = addresses[index] + beyond
        for piece, encode, index, beyond in self._maps:
            pieces[piece] = encode(addresses[index] + beyond)
        return self._pack(*self._pick(pieces))
