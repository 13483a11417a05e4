"""The benchmarks of the expert layer, at the sizes of Qwen3.6, of DeepSeek V3.2 on 8 ranks and of V4-Flash on 2."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, ClassVar

import torch

from .. import testing
from ..base.formats import Quantising
from ..ops.matmul.activation import rows_of_a_column
from ..testing.moe_cases import draw_ids
from ..weights.schemes import SCHEMES, Scheme
from .benchmark import Benchmark
from .linear import SWEEP_ROWS

# Experts, top-k, hidden size and width.
LAYERS = ((256, 8, 2048, 512), (256, 8, 7168, 256), (256, 6, 4096, 1024))
TOKENS = (1, 4, 16, 64, 256, 2048, 8192)


@dataclass(frozen=True)
class Moe(Benchmark):
    runs_on_deep_gemm: ClassVar[bool] = False

    tokens: int
    experts: int
    top_k: int
    hidden: int
    width: int
    format: str = "fp8"
    crowded: bool = False  # half of all slots go to one expert
    quantize_input: Quantising = False
    activation: str = "silu"

    @property
    def label(self) -> str:
        return f"{self.tokens} top-{self.top_k} x {self.hidden} x {self.width} {self.format}{' crowded' * self.crowded}"

    @property
    def weight_format(self) -> Scheme:
        return SCHEMES[self.format]

    @cached_property
    def _routing(self) -> tuple[torch.Tensor, int]:
        """Ids that use the first experts, and how many those are."""
        ids = draw_ids(testing.Random("cpu"), self.tokens, self.top_k, self.experts, self.crowded)
        live, places = ids.unique(return_inverse=True)
        return places.int(), len(live)

    @property
    def _expert_values(self) -> int:
        return (rows_of_a_column(self.activation) + 1) * self.hidden * self.width

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.top_k * self._expert_values

    @property
    def moved_bytes(self) -> int:
        weights = self._routing[1] * self._expert_values * self.weight_format.bytes_per_value
        return round(weights) + 4 * self.tokens * self.hidden

    def draw(self) -> testing.MoeCase:
        sizes = self.tokens, self.experts, self.top_k, self.hidden, self.width
        options: dict[str, Any] = {"quantize_input": self.quantize_input, "activation": self.activation}
        return testing.moe(*sizes, self.device, self.weight_format, **options)

    def make(self) -> testing.MoeCase:
        return replace(self.draw(), topk_ids=self._routing[0].to(self.device))

    def copy(self, index: int) -> testing.MoeCase:
        """The experts already take gigabytes, so the next experts stand in for another copy."""
        ids, live = self._routing
        case: testing.MoeCase = replace(self.original, topk_ids=((ids + index * live) % self.experts).to(self.device))
        return case


def sweep() -> list[Benchmark]:
    layers = product(("fp8", "nvfp4"), (False, True))
    return [Moe(tokens, *LAYERS[0], *layer) for layer in layers for tokens in (*SWEEP_ROWS, 8192)]


def _family(format: str, crowded: bool = False, quantize_input: Quantising = False) -> Callable[[], list[Benchmark]]:
    return lambda: [Moe(tokens, *layer, format, crowded, quantize_input) for layer in LAYERS for tokens in TOKENS]


FAMILIES = {f"moe-{name}": _family(name) for name in ("fp8", "mxfp4", "nvfp4", "int4")}
FAMILIES["moe-crowded"] = _family("fp8", True)
FAMILIES |= {f"moe-{name}-prefill": _family(name, False, "prefill") for name in ("fp8", "mxfp4", "nvfp4")}
