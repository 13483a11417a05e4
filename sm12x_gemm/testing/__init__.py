"""Seeded random cases of every call, and the check of their results against float64.

case = testing.dense(16, 2112, 7168, "cuda")
case.run()
worst = case.check()
"""

from .cases import Case, GemmCase, LogitsCase, PrenormCase, contiguous, dense, einsum, masked, paged, prenorm, ragged
from .checker import CORE_ERROR, Core, Guarded, Mismatch, check, core_for, same_bits
from .inputs import BF16, FORMATS, FP8_BLOCKS, Formats, Random

__all__ = [
    "BF16",
    "CORE_ERROR",
    "FORMATS",
    "FP8_BLOCKS",
    "Case",
    "Core",
    "Formats",
    "GemmCase",
    "Guarded",
    "LogitsCase",
    "Mismatch",
    "PrenormCase",
    "Random",
    "check",
    "contiguous",
    "core_for",
    "dense",
    "einsum",
    "masked",
    "paged",
    "prenorm",
    "ragged",
    "same_bits",
]
