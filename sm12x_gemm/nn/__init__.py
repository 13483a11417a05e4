"""Modules over `linear`, `moe` and `expert_block`, whose state dicts have the names that checkpoints use."""

from .block import ExpertBlock
from .experts import Experts
from .linear import Linear

__all__ = ["ExpertBlock", "Experts", "Linear"]
