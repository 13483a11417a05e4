"""The benchmark. Its parts take any shape and can be used alone: see benchmark.py."""

from .attention import Attention, Topk
from .benchmark import Benchmark
from .families import FAMILIES
from .gemm import Contiguous, Dense, Einsum, Masked, Routed
from .libraries import DEEP_GEMM, OURS, Library
from .linear import Linear
from .logits import Paged, Ragged
from .mhc import Mhc
from .moe import Moe
from .prenorm import Prenorm
from .timing import race

__all__ = [
    "DEEP_GEMM",
    "FAMILIES",
    "OURS",
    "Attention",
    "Benchmark",
    "Contiguous",
    "Dense",
    "Einsum",
    "Library",
    "Linear",
    "Masked",
    "Mhc",
    "Moe",
    "Paged",
    "Prenorm",
    "Ragged",
    "Routed",
    "Topk",
    "race",
]
