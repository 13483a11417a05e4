"""What two runs show together."""

import math
import re
import statistics
from dataclasses import dataclass

from ....base.environment import PARTS
from . import Run

# A smaller loss than this, or than either side's spread, may be noise.
LEAST_LOSS = 0.02


@dataclass(frozen=True, slots=True)
class Agreement:
    """The differences between the two sides' log-probabilities of the same tokens."""

    mean: float
    largest: float
    tokens: int


def _agreement(ours: list[float], stock: list[float]) -> Agreement:
    differences = [abs(a - b) for a, b in zip(ours, stock, strict=True)]
    mean = statistics.fmean(differences)
    return Agreement(mean, mean if math.isnan(mean) else max(differences), len(differences))


@dataclass(frozen=True, slots=True)
class Comparison:
    ours: Run
    stock: Run
    times_layers: bool

    def gain(self, case: str) -> float | None:
        """How many times as fast the plugin is, if both sides were timed."""
        if case not in self.ours.timings or case not in self.stock.timings:
            return None
        ratio = self.ours.timings[case].median / self.stock.timings[case].median
        return 1 / ratio if self.times_layers else ratio

    def is_slower(self, case: str) -> bool:
        if (gain := self.gain(case)) is None:
            return False
        return gain < 1 - max(LEAST_LOSS, self.ours.timings[case].spread, self.stock.timings[case].spread)

    @property
    def slower(self) -> list[str]:
        return [case for case in self.ours.timings if self.is_slower(case)]

    @property
    def has_other_weights(self) -> bool:
        """Random weights differ where one side pads a layer and the other does not."""
        ours, stock = self.ours.engine, self.stock.engine
        return bool(ours and stock and ours.random_weights != stock.random_weights)

    @property
    def agreement(self) -> dict[str, Agreement]:
        """In "decode", the plugin sampled the tokens one by one, and stock vLLM scored them as a prompt."""
        ours, stock = self.ours.scores, self.stock.scores
        if ours is None or stock is None or self.has_other_weights:
            return {}
        return {
            "prefill": _agreement(ours.prompt, stock.prompt),
            "decode": _agreement(ours.continuation, stock.continuation),
        }

    @property
    def parts(self) -> list[str]:
        """Those that the plugin's line says it runs."""
        listed = re.search(r"\bruns ([^.]*)", self.ours.engine.plugin) if self.ours.engine else None
        return [part for part in PARTS if listed and part in re.findall(r"\w+", listed[1])]
