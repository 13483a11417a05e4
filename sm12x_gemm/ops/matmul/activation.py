"""The activations of results/activation.cuh."""

from numbers import Real
from typing import Any, Literal, get_args

import torch

Activation = Literal["silu", "swigluoai", "swigluoai_uninterleave", "gelu", "gelu_tanh", "relu2"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def rows_of_a_column(activation: str | None) -> int:
    """How many of a weight's rows give one column of the result: a gate row and an up row, or just one."""
    return 1 if activation in (None, "relu2") else 2


def checked_limit(call: str, activation: Any, swiglu_limit: Any) -> float | None:
    """Checks a call's two arguments of these names, and returns the limit that applies."""
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"{call}: activation is {activation!r}, but must be one of {', '.join(map(repr, ACTIVATIONS))}."
        )
    if swiglu_limit is None:
        return 7.0 if activation.startswith("swigluoai") else None
    if activation == "relu2":
        raise ValueError(f"{call}: swiglu_limit is {swiglu_limit}, but must be None, since 'relu2' has no gate.")
    if isinstance(swiglu_limit, bool) or not isinstance(swiglu_limit, (float, int, Real)):
        raise TypeError(f"{call}: swiglu_limit is a {type(swiglu_limit).__name__}, but must be a number.")
    limit = min(float(swiglu_limit), LARGEST_FLOAT32)
    if not limit > 0:
        raise ValueError(f"{call}: swiglu_limit is {swiglu_limit}, but must be positive, or None for no limit.")
    return limit
