"""The benchmarks of the GEMMs in other orders, in the forms that DeepGEMM runs on Hopper and at its tests' sizes."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import testing
from ..base.integers import align
from ..ops.gemm.axes import SUM_OF_PRODUCTS
from ..testing import BF16
from .benchmark import Benchmark, Entrant
from .gemm import EXPERT_SHAPES, WEIGHT_SHAPES, Dense

HEAD_SPLITS = (128, 64, 128)


@dataclass(frozen=True)
class _Products(Benchmark):
    """`groups` products of M x N x K."""

    form: str
    groups: int
    m: int
    n: int
    k: int

    @property
    def label(self) -> str:
        return f"{f'{self.groups} of ' * (self.groups > 1)}{self.m} x {self.n} x {self.k} {self.form}"

    @property
    def flops(self) -> int:
        return 2 * self.groups * self.m * self.n * self.k

    def _bytes(self, operand: int, output: float) -> int:
        return round(self.groups * (operand * (self.m + self.n) * self.k + output * self.m * self.n))

    @property
    def moved_bytes(self) -> int:
        return self._bytes(2, 2)

    def for_timing(self, case: testing.GemmCase) -> testing.GemmCase:
        """Callers add to d in place. For another c, DeepGEMM would copy it first."""
        return replace(case, options=case.options | {"c": case.d.zero_()}) if "c" in case.options else case


class Ordered(_Products):
    """bf16, with `form` for the nt in a call's name."""

    def make(self) -> testing.GemmCase:
        if self.groups == 1:
            return testing.ordered(self.form, self.m, self.n, self.k, self.device, BF16)
        return testing.in_order(
            testing.contiguous([self.m] * self.groups, self.n, self.k, self.device, BF16, zero_padding=True), self.form
        )


class AlongK(_Products):
    """FP8 in the form nt, and bf16 in tn. The groups' depths are within 30% of their mean, `k`."""

    @property
    def moved_bytes(self) -> int:
        return self._bytes(1 if self.form == "nt" else 2, 8)

    def make(self) -> testing.GemmCase:
        draw = random.Random(0)
        changes = [align(round(self.k * draw.uniform(0, 0.3)), 128) for _ in range(self.groups // 2)]
        ks = [self.k + sign * change for change in changes for sign in (1, -1)]
        if self.form == "tn":
            return testing.k_grouped("tn", ks, self.m, self.n, self.device, BF16)
        case = testing.k_grouped("nt", ks, self.m, self.n, self.device)
        # DeepGEMM would otherwise transpose the scales inside the timing.
        case.a, case.b = ((values, scales.T.contiguous().T) for values, scales in (case.a, case.b))
        return case


class Einsum(_Products):
    """bf16, with `form` for the expression."""

    @property
    def moved_bytes(self) -> int:
        return self._bytes(2, 2 / self.groups if self.form == SUM_OF_PRODUCTS else 2)

    def make(self) -> testing.GemmCase:
        return testing.expression(self.form, self.groups, self.m, self.n, self.k, self.device, BF16)


class SkippingHeads(_Products):
    def rival(self, with_deep_gemm: bool) -> Entrant | None:
        """The same product with no gaps, since DeepGEMM's releases lack the call."""
        return Dense(self.m, self.n, self.k, device=self.device).rival(with_deep_gemm)

    @property
    def moved_bytes(self) -> int:
        return self._bytes(1, 2)

    def make(self) -> testing.GemmCase:
        return testing.skipping_heads(HEAD_SPLITS, self.m, self.n // 256, self.k, self.device)


FAMILIES: dict[str, Callable[[], list[Benchmark]]] = {
    "bf16-nn": lambda: [Ordered("nn", 1, 4096, k, n) for n, k in WEIGHT_SHAPES],
    "bf16-tn": lambda: [Ordered("tn", 1, n, 4096, k) for n, k in WEIGHT_SHAPES],
    "bf16-tt": lambda: [Ordered("tt", 1, n, 4096, k) for n, k in EXPERT_SHAPES],
    "bf16-grouped-nn": lambda: [Ordered("nn", 8, 4096, n, k) for n, k in EXPERT_SHAPES],
    "k-grouped-fp8": lambda: [AlongK("nt", groups, *mn, 32768 // groups) for groups in (4, 16) for mn in EXPERT_SHAPES],
    "k-grouped-bf16": lambda: [
        AlongK("tn", groups, *mn, 32768 // groups) for groups in (4, 16) for mn in EXPERT_SHAPES
    ],
    "einsum-bf16": lambda: [
        Einsum(expr, heads, tokens, n, k)
        for heads, r, d in ((128, 512, 128), (8, 4096, 1024))
        for expr, n, k in (("bhr,hdr->bhd", d, r), ("bhd,hdr->bhr", r, d))
        for tokens in (4, 128, 4096)
    ],
    "einsum-sum": lambda: [
        Einsum(SUM_OF_PRODUCTS, count, *sizes) for count in (129, 4096) for sizes in ((128, 384, 128), (256, 256, 256))
    ],
    "skip-head-mid": lambda: [SkippingHeads("", 1, m, n, 512) for m in (128, 4096) for n in (8192, 32768)],
}
