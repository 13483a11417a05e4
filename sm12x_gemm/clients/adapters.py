"""Finds the row, in a part's table of formats, for the class of a layer's `quant_method`."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from .seams import ChangedSeamError, Seam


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
