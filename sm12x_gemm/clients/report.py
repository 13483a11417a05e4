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
        self.share: float | None = None  # of a decode token's weight bytes that is ours, where the plugin can tell

    def note(self, part: str, reason: str | None, layer: str = "") -> None:
        """Counts the layer with this name as ours, or as the engine's if there is a reason."""
        self.outcomes[part][reason] += 1
        if isinstance(reason, Flag):
            self.costs.setdefault(reason, Counter())[layer.rpartition(".")[2]] += 1

    def line(self) -> str:
        """Such as "takes 97% of a decode token's weight bytes, and runs moe, linear. Left to vLLM: topk, mhc (why)".

        It has no full stop. Without a share it counts the layers of a part that has only some.
        """
        ours: list[str] = []
        left: dict[str, list[str]] = {}
        for part, outcomes in self.outcomes.items():
            if taken := outcomes[None]:
                is_counted = self.share is None and taken < outcomes.total()
                ours.append(f"{part} ({taken} of {outcomes.total()} layers)" if is_counted else part)
            for reason in filter(None, outcomes):
                left.setdefault(reason, []).append(part)
        share = (
            "" if self.share is None or not ours else f"takes {self.share:.0%} of a decode token's weight bytes, and "
        )
        sentences = [f"{share}runs {', '.join(ours) or 'no part of this model'}"]
        if left:
            reasons = "; ".join(f"{', '.join(parts)} ({reason})" for reason, parts in left.items())
            sentences.append(f"Left to {self.engine}: {reasons}")
        for flag, kinds in self.costs.items():
            layers = ", ".join(kind if count == 1 else f"{count} x {kind}" for kind, count in kinds.items())
            sentences.append(f"Setting {flag.partition(' is ')[0]} costs these layers: {layers}")
        return ". ".join([*sentences, *self.remarks])
