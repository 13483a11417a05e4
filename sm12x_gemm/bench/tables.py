"""Sums up measurements by family, finds the cliffs in a sweep, and prints both as tables."""

import statistics
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from .libraries import OURS
from .measure import Measurement

# The sweep's limits: on the time of an M over that of any larger one, and over that of the one before it.
MAX_OVER_LARGER, MAX_STEP = 1.1, 1.3

HEADER = (
    f"{'':56}{'ours, us':>16}{'peer, us':>16}\n"
    f"{'family':18}{'case':38}{'PDL off':>8}{'on':>8}{'PDL off':>8}{'on':>8}"
    f"{'speedup':>8}{'TFLOPS':>7}{'GB/s':>6}{'roof':>5}"
)
FAMILY_HEADER = (
    f"{'family':18}{'against':16}{'cases':>6}{'speedup':>8}{'PDL off':>8}{'on':>6}{'worst':>6}"
    f"{'TFLOPS':>7}{'GB/s':>6}{'roof':>5}"
)


@dataclass(frozen=True, slots=True)
class Summary:
    """A family's geometric means. The speedups cover the `compared` cases that both sides ran."""

    family: str
    against: str
    cases: int
    compared: int
    speedup: float | None
    speedup_pdl_off: float | None
    speedup_pdl_on: float | None
    worst_speedup: float | None
    tflops: float | None
    gb_s: float | None
    roofline_share: float | None


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None


def summarise(measurements: Sequence[Measurement]) -> list[Summary]:
    summaries = []
    for family in dict.fromkeys(measured.family for measured in measurements):
        members = [measured for measured in measurements if measured.family == family]
        speedups = [measured.speedup for measured in members if measured.speedup]
        pairs = [(measured.peer, measured.ours) for measured in members if measured.peer]
        summaries.append(
            Summary(
                family,
                against=pairs[0][0].name if speedups else "the roofline",
                cases=len(members),
                compared=len(speedups),
                speedup=_mean(speedups),
                speedup_pdl_off=_mean(_ratio(peer.pdl_off_us, ours.pdl_off_us) for peer, ours in pairs),
                speedup_pdl_on=_mean(_ratio(peer.pdl_on_us, ours.pdl_on_us) for peer, ours in pairs),
                worst_speedup=min(speedups, default=None),
                tflops=_mean(measured.tflops for measured in members),
                gb_s=_mean(measured.gb_s for measured in members),
                roofline_share=_mean(measured.roofline_share for measured in members),
            )
        )
    return summaries


def medians(samples: Iterable[tuple[str, object]]) -> dict[str, float]:
    """The median of each library's numbers, from (name, number or error) pairs."""
    numbers: dict[str, list[float]] = {}
    for name, value in samples:
        if isinstance(value, float):
            numbers.setdefault(name, []).append(value)
    return {name: statistics.median(values) for name, values in numbers.items()}


def cliffs(measurements: Sequence[Measurement]) -> list[str]:
    """A sentence for each M of a sweep that breaks a limit."""
    curves: dict[str, list[tuple[int, float]]] = {}
    layers = set()  # each token brings experts of its own, so a layer's steps are not held to a limit
    for measured in measurements:
        if measured.family == "sweep" and measured.ours.best_us:
            curves.setdefault(f"{measured.shape['n']}x{measured.shape['k']}", []).append(
                (measured.shape["m"], measured.ours.best_us)
            )
        elif measured.family == "layer-sweep" and measured.ours.best_us:
            tokens, _, layer = measured.case.partition(" ")
            layers.add(layer := layer.removeprefix("x "))
            curves.setdefault(layer, []).append((int(tokens), measured.ours.best_us))
    found = []
    for shape, curve in curves.items():
        curve.sort()
        for index, ((m, us), (next_m, next_us)) in enumerate(pairwise(curve)):
            best_m, best_us = min(curve[index + 1 :], key=lambda point: point[1])
            if us > MAX_OVER_LARGER * best_us:
                found.append(f"{shape}: M = {m} takes {us / best_us:.2f} times as long as the larger M = {best_m}")
            # Across values of M that were left out, time may also grow as the work does.
            if shape not in layers and next_us > MAX_STEP * us * next_m / (m + 1):
                found.append(f"{shape}: M = {next_m} takes {next_us / us:.2f} times as long as M = {m} before it")
    return found


def _cell(value: float | None, width: int, form: str) -> str:
    return f"{'-' if value is None else format(value, form):>{width}}"


def _rates(item: Measurement | Summary) -> str:
    return _cell(item.tflops, 7, ".0f") + _cell(item.gb_s, 6, ".0f") + _cell(item.roofline_share, 5, ".0%")


def error_line(name: str, error: str) -> str:
    return f"    {name} failed: {textwrap.shorten(error, 300)}"


def figures_text(measured: Measurement) -> str:
    times = [measured.ours.pdl_off_us, measured.ours.pdl_on_us]
    times += [measured.peer.pdl_off_us, measured.peer.pdl_on_us] if measured.peer else [None, None]
    cells = "".join(_cell(us, 8, ".1f") for us in times) + _cell(measured.speedup, 8, ".2f")
    return f"{measured.family:18}{measured.case:38}{cells}{_rates(measured)}"


def case_text(measured: Measurement) -> str:
    errors = [error_line(side.name, side.error) for side in (measured.ours, measured.peer) if side and side.error]
    return "\n".join([figures_text(measured), *errors])


def summary_text(summary: Summary) -> str:
    cases = f"{summary.compared}/{summary.cases}" if 0 < summary.compared < summary.cases else summary.cases
    return (
        f"{summary.family:18}{summary.against:16}{cases:>6}{_cell(summary.speedup, 8, '.2f')}"
        f"{_cell(summary.speedup_pdl_off, 8, '.2f')}{_cell(summary.speedup_pdl_on, 6, '.2f')}"
        f"{_cell(summary.worst_speedup, 6, '.2f')}{_rates(summary)}"
    )


def medians_text(title: str, by_name: dict[str, float], unit: str) -> str:
    ours = by_name.get(OURS.name)
    parts = [
        f"{name} {value:.2f} {unit}" + (f" ({value / ours:.2f} times ours)" if ours and name != OURS.name else "")
        for name, value in by_name.items()
    ]
    return f"{title}: {', '.join(parts)}"
