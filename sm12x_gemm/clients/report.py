"""The start-up line: which parts of a model run here, and why the others stay with the engine."""

from collections import Counter

from ..base.environment import PARTS


class Flag(str):
    """A reason that is the user's own choice of backend. The line goes on to tell which layers it costs."""


class Report:
    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.outcomes: dict[str, Counter[str | None]] = {part: Counter() for part in PARTS}
        self.costs: dict[Flag, Counter[str]] = {}
        self.remarks: list[str] = []  # sentences that end the line

    def note(self, part: str, reason: str | None, layer: str = "") -> None:
        """Counts the layer with this name as ours, or as the engine's if there is a reason."""
        self.outcomes[part][reason] += 1
        if isinstance(reason, Flag):
            self.costs.setdefault(reason, Counter())[layer.rpartition(".")[2]] += 1

    def line(self) -> str:
        """Such as "runs moe, linear (3 of 4 layers). Left to vLLM: linear (why); topk, mhc (why)". No full stop."""
        ours: list[str] = []
        left: dict[str, list[str]] = {}
        for part, outcomes in self.outcomes.items():
            if taken := outcomes[None]:
                ours.append(part if taken == outcomes.total() else f"{part} ({taken} of {outcomes.total()} layers)")
            for reason in filter(None, outcomes):
                left.setdefault(reason, []).append(part)
        sentences = [f"runs {', '.join(ours) or 'no part of this model'}"]
        if left:
            reasons = "; ".join(f"{', '.join(parts)} ({reason})" for reason, parts in left.items())
            sentences.append(f"Left to {self.engine}: {reasons}")
        for flag, kinds in self.costs.items():
            layers = ", ".join(kind if count == 1 else f"{count} x {kind}" for kind, count in kinds.items())
            sentences.append(f"Setting {flag.partition(' is ')[0]} costs these layers: {layers}")
        return ". ".join([*sentences, *self.remarks])
