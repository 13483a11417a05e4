"""Benchmarks of sparse attention and of the indexer's top-k, at the sizes of DeepSeek V3.2, V4 and GLM-5."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from .. import testing
from ..ops.attention.problem import VALUE_DIM, Layout, stored_bytes
from .benchmark import Benchmark

WINDOW = 128  # V4's latest keys, which every row sees beside the chosen ones
CONTEXT = 32768  # the keys that a prefill's rows choose from


@dataclass(frozen=True)
class Attention(Benchmark):
    """Each row of a decode step has keys of its own. The rows of a prefill share one request's."""

    runs_on_deep_gemm: ClassVar[bool] = False

    rows: int
    heads: int
    topk: int
    layout: Layout = "v32"
    prefill: bool = False

    @property
    def has_window(self) -> bool:
        return self.layout in ("v4", "v41")

    @property
    def keys(self) -> int:
        return self.topk + WINDOW * self.has_window

    @property
    def dim(self) -> int:
        return 512 if self.has_window else 576

    @property
    def label(self) -> str:
        return f"{self.rows} rows x {self.heads} heads x {self.keys} {self.layout} keys"

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.heads * self.keys * (self.dim + VALUE_DIM)

    @property
    def moved_bytes(self) -> int:
        key_bytes = stored_bytes(self.layout, self.dim)
        distinct_keys = CONTEXT if self.prefill else self.rows * self.keys
        return distinct_keys * key_bytes + self.rows * (4 * self.keys + 2 * self.heads * (self.dim + VALUE_DIM))

    def make(self) -> testing.AttentionCase:
        is_v4 = self.has_window
        return testing.attention(
            self.rows,
            self.heads,
            WINDOW if is_v4 else self.topk,
            self.device,
            self.layout,
            sink=is_v4,
            extra_width=self.topk if is_v4 else None,
            extra_page=64,
            slots=CONTEXT // (1 + is_v4) if self.prefill else self.rows * self.keys + 1,
            holes=False,
            distinct=not self.prefill,
        )


@dataclass(frozen=True)
class Topk(Benchmark):
    runs_on_deep_gemm: ClassVar[bool] = False

    rows: int
    length: int
    k: int

    @property
    def label(self) -> str:
        return f"top {self.k} of {self.rows} x {self.length}"

    @property
    def flops(self) -> int:
        return 0

    @property
    def moved_bytes(self) -> int:
        return 4 * self.rows * (self.length + self.k)

    def make(self) -> testing.TopkCase:
        return testing.topk([self.length] * self.rows, self.k, self.device)


FAMILIES: dict[str, Callable[[], list[Benchmark]]] = {
    "attention": lambda: [
        *(Attention(rows, heads, 2048) for rows, heads in ((1, 16), (16, 8), (64, 16), (32, 32), (256, 128))),
        *(Attention(rows, heads, 512, "v4") for rows, heads in ((1, 32), (64, 16), (32, 64))),
        Attention(4096, 16, 2048, prefill=True),
        Attention(4096, 16, 2048, "bf16", prefill=True),
        Attention(4096, 32, 512, "v4", prefill=True),
    ],
    "topk": lambda: [Topk(1, 131072, 2048), Topk(16, 8192, 512), Topk(64, 32768, 2048), Topk(4096, 32768, 2048)],
}
