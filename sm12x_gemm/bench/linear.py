"""The benchmarks of the linear layer, from bf16 tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .. import testing
from ..base.formats import Quantising
from ..weights.schemes import SCHEMES, Scheme
from .benchmark import Benchmark, Entrant
from .gemm import SWEEP_SHAPE, WEIGHT_SHAPES, Dense, Shape
from .libraries import CUBLASLT, OURS

# Those of dense models of 8 to 32 billion parameters.
LAYER_SHAPES = ((4096, 4096), (24576, 4096), (4096, 12288), (5120, 25600))
ROWS = (1, 4, 16, 32, 64, 256, 4096)
ROUTER_SHAPES = ((256, 7168), (256, 2048), (64, 2048))
# Both sides of each change of kernel for few tokens, and then steps of a half or more.
SWEEP_ROWS = (1, 2, 4, 5, 8, 9, 16, 17, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096)


@dataclass(frozen=True)
class Linear(Benchmark):
    m: int
    n: int
    k: int
    format: str = "fp8"
    quantize_input: Quantising = None

    @property
    def label(self) -> str:
        return f"{self.m} x {self.n} x {self.k} {self.format}"

    @property
    def weight_format(self) -> Scheme:
        return SCHEMES[self.format]

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def moved_bytes(self) -> int:
        return round(self.n * self.k * self.weight_format.bytes_per_value) + 2 * self.m * (self.k + self.n)

    def make(self) -> testing.LinearCase:
        return testing.linear(
            self.m, self.n, self.k, self.device, self.weight_format, quantize_input=self.quantize_input
        )

    def rival(self, with_deep_gemm: bool) -> Entrant:
        """Torch for bf16. For the others, this library's FP8 GEMM on tokens that are quantised already."""
        if self.format == "bf16":
            return Entrant(CUBLASLT.name, _ByTorch(self.m, self.n, self.k, "bf16", device=self.device), CUBLASLT)
        return Entrant("the FP8 GEMM", Dense(self.m, self.n, self.k, device=self.device), OURS)


class _TorchCase(testing.LinearCase):
    def bound(self, library: Any = torch) -> Callable[[], Any]:
        return partial(library.nn.functional.linear, self.x, self.weight[0], out=self.output.tensor)


class _ByTorch(Linear):
    def make(self) -> testing.LinearCase:
        case = super().make()
        return _TorchCase(case.x, case.weight, case.output)


def sweep() -> list[Benchmark]:
    return [Linear(m, *SWEEP_SHAPE, format) for format in ("fp8", "nvfp4") for m in SWEEP_ROWS]


def _family(
    format: str,
    quantize_input: Quantising = None,
    shapes: tuple[Shape, ...] = LAYER_SHAPES,
    rows: tuple[int, ...] = ROWS,
) -> Callable[[], list[Benchmark]]:
    return lambda: [Linear(m, n, k, format, quantize_input) for m in rows for n, k in shapes]


FAMILIES = {f"linear-{name}": _family(name) for name in ("fp8", "fp8-rows", "mxfp4", "nvfp4", "int4")}
FAMILIES |= {f"linear-{name}-a16": _family(name, False) for name in ("fp8", "mxfp4")}
FAMILIES["linear-nvfp4-prefill"] = _family("nvfp4", "prefill")
FAMILIES["linear-bf16"] = _family("bf16", None, WEIGHT_SHAPES + ROUTER_SHAPES, (1, 4, 16))
