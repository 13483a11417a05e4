"""What calibration knows of an operation's cost model: its constants that depend on the card, and its estimate.

An operation subclasses `Costs` and registers `estimate` for its plans. Its constants are then fitted, stored and
checked with the others.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache, singledispatch
from typing import ClassVar, TypeVar

from ..base.gpus import Gpu
from .plan import Plan
from .problem import Problem

Self = TypeVar("Self", bound="Costs")


@dataclass(frozen=True)
class Costs:
    """One operation's constants, as fields with positive defaults.

    A calibration file stores the fields of all operations in one table, so each name must be unique and keep its
    meaning. A constant that a file lacks has its default.
    """

    retired: ClassVar[tuple[str, ...]] = ()  # former fields, which older files hold and no estimate reads

    @classmethod
    def defaults_for(cls: type[Self], gpu: Gpu) -> Self:
        """The constants of a card that has not been calibrated."""
        return cls()

    @classmethod
    @lru_cache(maxsize=256)
    def of(cls: type[Self], gpu: Gpu) -> Self:
        """The constants in force on `gpu`."""
        own = {field.name for field in fields(cls)}
        return replace(cls.defaults_for(gpu), **{name: value for name, value in gpu.fitted_costs if name in own})


def all_defaults() -> dict[str, float]:
    """Every operation's constants by name, as their classes declare them."""
    return {name: value for kind in Costs.__subclasses__() for name, value in asdict(kind()).items()}


def all_retired() -> set[str]:
    return {name for kind in Costs.__subclasses__() for name in kind.retired}


def all_in_force(gpu: Gpu) -> dict[str, float]:
    """Every operation's constants on `gpu`, by name."""
    return {name: value for kind in Costs.__subclasses__() for name, value in asdict(kind.of(gpu)).items()}


def changed(gpu: Gpu, constants: Mapping[str, float]) -> Gpu:
    """`gpu` with these constants in place of its own."""
    return replace(gpu, fitted_costs=tuple((all_in_force(gpu) | dict(constants)).items()))


@singledispatch
def estimate(plan: Plan, problem: Problem, gpu: Gpu) -> float:
    """The microseconds that `plan` is expected to take for `problem`."""
    raise NotImplementedError(f"no estimate is registered for {type(plan).__name__}")
