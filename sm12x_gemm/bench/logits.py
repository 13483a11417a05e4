"""The MQA logits cases, called as vLLM 0.35 calls them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .. import reference, testing
from ..testing.cases import absolute
from ..testing.checker import as_bits
from .case import Call, Case, Operands, spread
from .libraries import Library

HEAD_DIM, PAGE = 128, 64
VECTOR_BYTES = HEAD_DIM + 4  # a key and its scale, or a query's head and its weight
CHECKED_QUERIES = 64


@dataclass(frozen=True)
class Paged(Case):
    lengths: tuple[int, ...]  # the keys of each request
    next_n: int = 1
    heads: int = 64

    @property
    def label(self) -> str:
        low, high = min(self.lengths), max(self.lengths)
        keys = str(high) if low == high else f"{low}..{high}"
        return f"{len(self.lengths)} x {self.next_n}, {self.heads} heads, {keys}"

    @property
    def flops(self) -> int:
        return 2 * self.next_n * self.heads * HEAD_DIM * sum(self.lengths)

    @property
    def moved_bytes(self) -> int:
        queries = len(self.lengths) * self.next_n * self.heads
        return (queries + sum(self.lengths)) * VECTOR_BYTES + 4 * self.next_n * sum(self.lengths)

    def make(self) -> Operands:
        made = testing.paged(self.lengths, self.device, next_n=self.next_n, heads=self.heads, page=PAGE)
        return {
            "q": made.q[0],
            "cache": made.kv,
            "weights": made.weights,
            "lens": made.after[0],
            "table": made.after[1],
        }

    def bind(self, library: Library, operands: Operands) -> Call:
        module, (q, *rest) = library.module, operands.values()
        # A server computes the schedule once a step for all its layers, so it is not timed.
        schedule = module.get_paged_mqa_logits_metadata(operands["lens"], PAGE, module.get_num_sms())
        logits, arguments = module.fp8_fp4_paged_mqa_logits, ((q, None), *rest, schedule, max(self.lengths))
        return Call(lambda: logits(*arguments))

    @cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        q, cache, weights, lens, table = self.operands.values()
        reference.split_pages(unsigned := cache.clone())[0].bitwise_and_(0x7F)
        width = max(self.lengths)

        def logits(q: Tensor, cache: Tensor, weights: Tensor) -> Tensor:
            return reference.fp8_paged_mqa_logits(q, cache, weights, lens, table, None, width, False, torch.float64)

        return logits(q, cache, weights), logits(absolute(q), unsigned, weights.abs())

    def compare(self, outputs: Sequence[Tensor], call: Call, core: testing.Core) -> None:
        testing.check(outputs[0], *self._expected, core)


@dataclass(frozen=True)
class Ragged(Case):
    """Causal: the queries are the last tokens of the sequence."""

    queries: int
    heads: int
    keys: int

    @property
    def label(self) -> str:
        return f"{self.queries}, {self.heads} heads, {self.keys}"

    @property
    def _ends(self) -> range:
        return range(self.keys - self.queries + 1, self.keys + 1)

    @property
    def flops(self) -> int:
        return 2 * self.heads * HEAD_DIM * sum(self._ends)

    @property
    def moved_bytes(self) -> int:
        return (self.queries * self.heads + self.keys) * VECTOR_BYTES + 4 * sum(self._ends)

    def make(self) -> Operands:
        made = testing.ragged([0] * self.queries, list(self._ends), self.keys, self.device, heads=self.heads)
        names = ("q", "keys", "scales", "weights", "starts", "ends")
        return dict(zip(names, (made.q[0], *made.kv, made.weights, *made.after), strict=True))

    def bind(self, library: Library, operands: Operands) -> Call:
        q, keys, scales, *rest = operands.values()
        logits, width = library.module.fp8_fp4_mqa_logits, self.keys
        return Call(lambda: logits((q, None), (keys, scales), *rest, max_seqlen_k=width))

    @cached_property
    def _expected(self) -> tuple[Tensor, Tensor, Tensor]:
        q, keys, scales, weights, starts, ends = self.operands.values()
        rows = torch.tensor(spread(self.queries, CHECKED_QUERIES), device=self.device)
        signed = (as_bits(q)[rows].view(q.dtype), (keys, scales), weights[rows])

        def logits(q: Tensor, kv: tuple[Tensor, Tensor], weights: Tensor) -> Tensor:
            return reference.fp8_mqa_logits(q, kv, weights, starts[rows], ends[rows], logits_dtype=torch.float64)

        return rows, logits(*signed), logits(*absolute(signed))

    def compare(self, outputs: Sequence[Tensor], call: Call, core: testing.Core) -> None:
        rows, exact, magnitude = self._expected
        testing.check(outputs[0][rows], exact, magnitude, core)
        if outputs[0].isnan().tril_(self.keys - self.queries).any():
            raise testing.Mismatch("some logits in range were not written")
