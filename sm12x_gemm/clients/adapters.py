"""Adapters: which of the layouts each of an engine's quantisation methods holds, and how a layer finds its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ..weights.layouts import Layout
from .seams import ChangedSeamError, Seam


@dataclass(frozen=True)
class Adapter:
    """One row of a part's table. A part that needs to know more of a method adds fields in a subclass.

    Args:
        method: The class of the object that creates and multiplies a layer's weights.
        layout: Given that object and the layer: the layout of its parameters, or why it is none that we run.
        declares_tokens: Given that object: whether the checkpoint declares quantised tokens.
    """

    method: Seam
    layout: Callable[[Any, Any], Layout | str]
    declares_tokens: Callable[[Any], bool]


class _Adapter(Protocol):
    @property
    def method(self) -> Seam: ...


_Row = TypeVar("_Row", bound=_Adapter)


def adapter_for(method: object, adapters: Sequence[_Row], is_tested: bool = True) -> _Row | None:
    """None if the table does not have this method's class.

    In an untested release of the engine such a class may be one of the table's under a new name. So there the table's
    classes are looked up, and one that is gone raises ChangedSeamError.
    """
    named = next((each for each in adapters if each.method.is_class_of(method)), None)
    if named is not None or is_tested:
        return named
    return next((each for each in adapters if each.method.find() is type(method)), None)


def adapter_of(method: object, adapters: Sequence[_Row]) -> _Row:
    """For a method that `adapter_for` has found in the table."""
    if (adapter := adapter_for(method, adapters, is_tested=False)) is None:
        raise ChangedSeamError(f"{type(method).__name__} has taken the place of a layer's method")
    return adapter
