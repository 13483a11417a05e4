"""What a launch is asked to do, with no tensor in it: hashable, and all that planning may look at."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

Self = TypeVar("Self", bound="Problem")


@dataclass(frozen=True, slots=True)
class Problem:
    """Each operation subclasses this, and registers the subclass's planner with `planner`.

    The fields are stored in manifests and tuning files. So none may be renamed, and a new one needs a default under
    which the problem means what it meant without it.
    """

    kind: ClassVar[str]  # its name in stored files
    is_tunable: ClassVar[bool] = False  # a tuning file may choose its plan for a range of its field `m`

    kinds: ClassVar[dict[str, type["Problem"]]] = {}

    def __init_subclass__(cls) -> None:
        Problem.kinds[cls.kind] = cls

    def describe(self) -> str:
        """A few words for listings and messages."""
        return self.kind

    def requirements(self) -> dict[str, bool]:
        """Each limit of the kernels as a sentence, and whether it is met. A problem from a file has passed no call."""
        return {}

    def unmet_requirement(self) -> str | None:
        return next((sentence for sentence, is_met in self.requirements().items() if not is_met), None)

    def for_any_m(self: Self) -> Self:
        """The problem that stands for this one at every number of rows. Manifests and prewarming go by it."""
        return self

    def batch_invariant(self: Self) -> Self:
        """What this problem becomes when a row's bits must not depend on the other rows."""
        return self
