"""Modules over `linear` and `moe`, whose state dicts have the names that checkpoints use."""

from .experts import Experts
from .linear import Linear

__all__ = ["Experts", "Linear"]
