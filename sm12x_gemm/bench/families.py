"""The benchmarks by family. Each operation's module offers its own, as functions: a benchmark belongs to a GPU."""

from collections.abc import Callable

from .. import testing
from . import attention, block, gemm, gemm_orders, linear, logits, mhc, moe, prenorm
from .benchmark import Benchmark, Sample

FAMILIES: dict[str, Callable[[], list[Benchmark]]] = gemm.FAMILIES | prenorm.FAMILIES | logits.FAMILIES
FAMILIES |= linear.FAMILIES | moe.FAMILIES | block.FAMILIES | attention.FAMILIES | mhc.FAMILIES | gemm_orders.FAMILIES


def layer_sweep() -> list[Benchmark]:
    return linear.sweep() + moe.sweep()


def samples() -> list[Benchmark]:
    return [Sample(name) for name in testing.samples(testing.Sizes())]


def first_calls() -> list[Benchmark]:
    """One for each kind of kernel that DeepGEMM has too."""
    n, k = gemm.EXPERT_SHAPES[1]
    gemms = [gemm.Dense(1, n, k), gemm.Dense(4096, n, k), gemm.Masked(32, 4, n, k)]
    return [*gemms, logits.Paged((8192,) * 8), logits.Ragged(2048, 64, 8192)]
