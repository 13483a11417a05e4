"""Scale layouts, quantisers and integer helpers, under DeepGEMM's names."""

from . import layout, math
from .layout import *  # noqa: F403
from .math import *  # noqa: F403

__all__ = [*layout.__all__, *math.__all__]
