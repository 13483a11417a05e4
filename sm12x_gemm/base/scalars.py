"""Checks of the plain numbers that calls take, which turn them into Python's own types."""

from numbers import Integral, Real
from typing import Any

import torch

_FLOAT32_MAX = 3.4028234e38


def finite(call: str, name: str, value: Any) -> float:
    """A number that a kernel takes as float32."""
    if isinstance(value, bool) or not isinstance(value, float | int | torch.SymFloat | Real):
        raise TypeError(f"{call}: {name} is a {type(value).__name__}, but must be a float.")
    if not -_FLOAT32_MAX <= (number := float(value)) <= _FLOAT32_MAX:
        raise ValueError(f"{call}: {name} is {value}, but must be finite in float32.")
    return number


def whole(call: str, name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | Integral):
        raise TypeError(f"{call}: {name} is a {type(value).__name__}, but must be an int.")
    if not least <= (number := int(value)) <= most:
        raise ValueError(f"{call}: {name} is {value}, but must be from {least} to {most}.")
    return number


def at_most(call: str, what: str, value: int, most: int) -> None:
    if value > most:
        raise ValueError(f"{call}: {what} is {value}, but the most supported is {most}.")
