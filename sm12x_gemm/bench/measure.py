"""One case, checked and timed beside its rival."""

from dataclasses import dataclass, field, replace
from typing import Any

from ..testing import Mismatch
from . import timing
from .benchmark import Benchmark, Entrant
from .libraries import OURS
from .roofline import Roofline


@dataclass(slots=True)
class Outcome:
    """What one entrant did. A wrong result is still timed; a call that raises is not."""

    name: str
    is_ours: bool
    pdl_off_us: float | None = None
    pdl_on_us: float | None = None
    host_us: float | None = None
    host_new_address_us: float | None = None
    error: str | None = None

    @property
    def best_us(self) -> float | None:
        return min((us for us in (self.pdl_off_us, self.pdl_on_us) if us is not None), default=None)


@dataclass(slots=True)
class Measurement:
    """One case's times on both sides: a line of the benchmark's table."""

    family: str
    case: str
    shape: dict[str, Any]
    flops: int
    moved_bytes: int
    roofline_us: float
    ours: Outcome
    peer: Outcome | None
    # Derived from the better of each one's two times; None where a time is missing.
    speedup: float | None = field(init=False)
    tflops: float | None = field(init=False)
    gb_s: float | None = field(init=False)
    roofline_share: float | None = field(init=False)

    def __post_init__(self) -> None:
        ours, peer = self.ours.best_us, self.peer.best_us if self.peer else None
        self.speedup = peer / ours if ours and peer else None
        self.tflops = self.flops / ours / 1e6 if ours else None
        self.gb_s = self.moved_bytes / ours / 1e3 if ours else None
        self.roofline_share = self.roofline_us / ours if ours else None


def entrants(benchmark: Benchmark, with_deep_gemm: bool) -> list[Entrant]:
    """This library, then its rival if it has one. They hold a benchmark of their own, so its operands go with them."""
    benchmark = replace(benchmark)
    ours, rival = Entrant(OURS.name, benchmark, OURS), benchmark.rival(with_deep_gemm)
    return [ours, rival] if rival else [ours]


def _enter(entrant: Entrant, outcome: Outcome) -> dict[bool, timing.Launch]:
    """Checks the entrant and records its graphs, by PDL mode."""
    benchmark, library = entrant.benchmark, entrant.library
    try:
        for pdl in library.pdl_modes:
            try:
                benchmark.check(library, pdl)
            except Mismatch as error:
                outcome.error = f"wrong result with PDL {'on' if pdl else 'off'}: {error}"
        graphs = {pdl: benchmark.graph(library, pdl) for pdl in library.pdl_modes}
        outcome.host_us, outcome.host_new_address_us = benchmark.host_times(library)
    except Exception as error:  # one case that cannot run must not cost all the others
        outcome.error = f"{type(error).__name__}: {error}"
        return {}
    return graphs


def measure(family: str, benchmark: Benchmark, with_deep_gemm: bool, roofline: Roofline) -> Measurement:
    rivals = entrants(benchmark, with_deep_gemm)
    benchmark = rivals[0].benchmark
    outcomes = [Outcome(entrant.name, entrant.library == OURS) for entrant in rivals]
    lanes = [
        (outcome, pdl, graph, entrant.benchmark.graph_length)
        for entrant, outcome in zip(rivals, outcomes, strict=True)
        for pdl, graph in _enter(entrant, outcome).items()
    ]
    times = timing.race([graph for _, _, graph, _ in lanes])
    for (outcome, pdl, _, length), microseconds in zip(lanes, times, strict=True):
        setattr(outcome, "pdl_on_us" if pdl else "pdl_off_us", microseconds / length)
    return Measurement(
        family,
        benchmark.label,
        benchmark.shape,
        benchmark.flops,
        benchmark.moved_bytes,
        roofline.microseconds(benchmark.flops, benchmark.moved_bytes),
        ours=outcomes[0],
        peer=outcomes[1] if len(outcomes) > 1 else None,
    )
