"""A benchmark: one of `testing`'s cases at a given size, with its work, its rival and its timing.

    benchmark = Dense(16, 4096, 7168)
    benchmark.check()  # raises on a wrong result
    benchmark.time(pdl=True)  # microseconds a call

Each timing records a new graph, so it follows any change of plan since the last. The operands are made at first use
and go with the object.
"""

from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch

from .. import testing
from ..base.integers import align, ceil_div
from ..core import runtime
from ..testing.inputs import poison
from . import timing
from .libraries import DEEP_GEMM, OURS, Library

# Operand copies rotate over this much memory, so that L2 does not hold the weights.
FOOTPRINT_BYTES = 256 << 20
MAX_COPIES = 1024
# A graph does about this much, 1.5 ms of work on an H100, beside which its own launch is nothing.
GRAPH_BYTES, GRAPH_FLOPS, MAX_REPEATED_LAUNCHES = 4 << 30, 2 * 10**12, 96


class Entrant(NamedTuple):
    """One side of a comparison."""

    name: str
    benchmark: "Benchmark"
    library: Library


@dataclass(frozen=True)
class Benchmark:
    """Equal benchmarks have equal operands. dataclasses.replace gives one that holds none yet."""

    runs_on_deep_gemm: ClassVar[bool] = True

    device: torch.device = field(default_factory=lambda: runtime.current_device(), kw_only=True, repr=False)

    @property
    def label(self) -> str:
        raise NotImplementedError

    @property
    def shape(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name != "device"}

    @property
    def flops(self) -> int:
        raise NotImplementedError

    @property
    def moved_bytes(self) -> int:
        """Each live input read once and each live output written once."""
        raise NotImplementedError

    def make(self) -> Any:
        """Draws the testing.Case that is checked and timed."""
        raise NotImplementedError

    def copy(self, index: int) -> Any:
        """The same work on other memory."""
        return self.original.clone()

    def adapt(self, case: Any, library: Library) -> Any:
        """The case as a client would send it to this library."""
        return case

    def for_timing(self, case: Any) -> Any:
        """The case as it is repeated, where that differs from the one that is checked."""
        return case

    def alignment(self, library: Library) -> int:
        """The alignment of the contiguous layouts that this library gets."""
        return 128

    def rival(self, with_deep_gemm: bool) -> Entrant | None:
        return Entrant(DEEP_GEMM.name, self, DEEP_GEMM) if with_deep_gemm and self.runs_on_deep_gemm else None

    @cached_property
    def original(self) -> Any:
        return self.make()

    @cached_property
    def copies(self) -> list[testing.Case]:
        count = min(ceil_div(FOOTPRINT_BYTES, self.moved_bytes), MAX_COPIES)
        return [self.original, *(self.copy(index) for index in range(1, count))]

    @cached_property
    def graph_length(self) -> int:
        wanted = min(GRAPH_BYTES // self.moved_bytes, GRAPH_FLOPS // max(1, self.flops), MAX_REPEATED_LAUNCHES)
        return align(max(wanted, 2), len(self.copies))

    @cached_property
    def _adapted(self) -> dict[tuple[Library, int], testing.Case]:
        return {}

    def case(self, library: Library, copy: int = 0) -> testing.Case:
        if (library, copy) not in self._adapted:
            self._adapted[library, copy] = self.adapt(self.copies[copy] if copy else self.original, library)
        return self._adapted[library, copy]

    def launch(self, library: Library = OURS, pdl: bool = False) -> Any:
        case = self.case(library)
        with library.settings(pdl, self.alignment(library)):
            return case.run(library.module)

    def check(self, library: Library = OURS, pdl: bool = False) -> None:
        """Runs the call on poisoned outputs, and raises testing.Mismatch unless it agrees with float64."""
        case = self.case(library)
        self.launch(library, pdl)
        for output in case.outputs():
            poison(output)
        del output
        case.result = None  # where the call allocates its result, it now gets that memory again
        self.launch(library, pdl)
        with OURS.settings(pdl, self.alignment(library)):
            case.check_quickly(None if library == OURS else "wgmma")

    def graph(self, library: Library = OURS, pdl: bool = False) -> timing.Launch:
        """Replays `graph_length` calls, taking the copies in turn. It is valid while the benchmark lives."""
        cases = [self.for_timing(self.case(library, copy)) for copy in range(len(self.copies))]
        launches = [case.bound(library.module) for case in cases]
        with library.settings(pdl, self.alignment(library)):
            return timing.capture(launches * (self.graph_length // len(launches)))

    def time(self, library: Library = OURS, pdl: bool = False, rounds: int = timing.ROUNDS) -> float:
        """Microseconds a call. To compare several, give their graphs to timing.race, which takes them in turns."""
        return timing.race([self.graph(library, pdl)], rounds)[0] / self.graph_length

    def with_new_output(self, case: Any) -> Any:
        """The case with an output in new memory, or None if this benchmark does not time that."""
        return None

    def host_times(self, library: Library = OURS) -> tuple[float, float | None]:
        """Microseconds on the host of a repeated call, and of one whose output lies at an address not seen before."""
        case = self.case(library)
        with library.settings(False, self.alignment(library)):
            repeated = timing.host_microseconds([case.bound(library.module)] * timing.HOST_CALLS)
            moved = [self.with_new_output(case) for _ in range(timing.HOST_CALLS)]
            launches = [each.bound(library.module) for each in moved if each]
            return repeated, timing.host_microseconds(launches) if launches else None


@dataclass(frozen=True)
class Sample(Benchmark):
    """One of testing.samples, so that every operation is timed. All its tensors count as moved, and no arithmetic."""

    runs_on_deep_gemm: ClassVar[bool] = False

    name: str
    sizes: testing.Sizes = field(default_factory=testing.Sizes)

    @property
    def label(self) -> str:
        return self.name

    @property
    def shape(self) -> dict[str, Any]:
        return asdict(self.sizes)

    @property
    def flops(self) -> int:
        return 0

    @cached_property
    def moved_bytes(self) -> int:
        self.launch()
        return sum(tensor.nbytes for tensor in (*self.original.inputs(), *self.original.outputs()))

    def make(self) -> testing.Case:
        return testing.samples(self.sizes)[self.name](self.device)
