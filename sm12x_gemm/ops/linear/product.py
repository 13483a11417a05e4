"""One checked weight of a call of `linear`, and its route: tokens in 16 bits, or a GEMM's kernels."""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch

from ...base.encoding import FLOATS
from ...base.environment import environment
from ...base.formats import FLOAT_TYPES, Quantising
from ...base.integers import align
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, announce, choose
from ...weights.crossing import most_exact_rows, why_linear_cannot_quantise
from ..gemm.operands import gemm_launch, has_aligned_rows
from ..matmul.activation import Activation
from ..matmul.norm import row_fields
from ..matmul.operand import WeightNames, check_weight
from ..matmul.tokens import plain_tokens, token_form
from ..quantise.rows import TokenForm
from . import costs
from .by_gemm import plain_gemm, quantised_gemm
from .feed import Feed, Named, Stage, quantiser_problem
from .plan import LinearStreamPlan, LinearTilePlan
from .problem import LinearProblem
from .tokens import TokensProblem

PREFETCH_US = 0.7  # about the gap between two kernels, in which memory would otherwise idle. More delays the loads


@dataclass(frozen=True)
class Gate:
    activation: Activation
    limit: float | None

    def stage(self, given: Named, k: int, dtype: torch.dtype) -> Stage:
        """The launch of its own, which makes rows of `k` elements in this type."""
        problem = TokensProblem(k, FLOAT_TYPES[dtype], activation=self.activation, in_type=FLOAT_TYPES[given[1].dtype])
        return Stage(problem, {"x": row_fields(*given), "limit": self.limit or inf}, len(given[1]))


class Product:
    """Making one checks the weight and the result, and asks for no scratch yet.

    The result is an argument's name, or else scratch. The tokens are as many as "x" has, and of its type.
    `parts` is as in `check_weight`, and must be 1 where tokens may be quantised.
    """

    def __init__(
        self,
        arguments: Arguments,
        names: WeightNames,
        out: str | Named,
        format: str | None,
        wish: Quantising,
        gate: Gate | None = None,
        parts: int = 1,
    ) -> None:
        self.arguments, self.names, self.gate = arguments, names, gate
        self.x = arguments.tensors["x"]
        self.out = out if isinstance(out, tuple) else (out, arguments.tensor(out, FLOATS, 2))
        self.weight = weight = check_weight(arguments, names, format, 2, FLOAT_TYPES[self.x.dtype], parts)
        if isinstance(out, str):
            arguments.writable(out)
            if gate:
                arguments.rows_aligned(out)
        arguments.check_device()
        self.most_exact = self._quantises_beyond(wish)
        # The GEMM takes the weight's rows in their stored order, which an MXFP4 weight's tokens then keep too.
        self.quantised_form = None if self.most_exact is None else replace(token_form(weight.matrix), evens_first=False)
        self.problem = LinearProblem(
            m=len(self.x),
            matrix=weight.matrix,
            out_type=FLOAT_TYPES[self.out[1].dtype],
            aligned=has_aligned_rows(self.out[1][None]),
            whole_scales=weight.whole_scales,
            invariant=environment().batch_invariant,
            only_few=self.most_exact is not None,
            activation=gate.activation if gate else None,
        )

    def _quantises_beyond(self, wish: Quantising) -> int | None:
        """The number of rows beyond which the tokens are quantised, or None if they never are."""
        matrix, format = self.weight.matrix, self.weight.matrix.format
        obstacle = why_linear_cannot_quantise(format, matrix.scale_depth, matrix.k, matrix.swizzled)
        if wish == "prefill" or (wish is None and format.token_type == "e4m3"):
            most = None if obstacle else most_exact_rows(format, matrix.scale_depth, self.arguments.gpu)
            most = 0 if most and environment().batch_invariant else most
        elif wish and obstacle:
            raise self.arguments.error(f"quantize_input is True, but must not be, as {obstacle}.")
        else:
            most = 0 if wish else None
        return most if matrix.k else None

    @property
    def form(self) -> TokenForm | None:
        """That of this call's tokens, or None for 16 bits."""
        return self.quantised_form if len(self.x) > (self.most_exact or 0) else None

    @property
    def _is_plain_gemm(self) -> bool:
        matrix = self.weight.matrix
        return (matrix.type == "bf16" and not self.gate) or not matrix.k

    def _before_gate(self) -> Named:
        """What a GEMM writes. A gate gets bf16, since fp16 could overflow where its result does not."""
        shape = len(self.x), self.weight.matrix.n
        return (f"{self.out[0]} before its gate", torch.empty(shape, dtype=torch.bfloat16, device="meta"))

    def announce(self) -> None:
        """Tells of every route, so that a manifest, and a warm-up, covers every number of tokens."""
        arguments, form = self.arguments, self.quantised_form
        if self._is_plain_gemm:
            announce(plain_gemm(arguments, self.names, self.weight, self.out)[0], arguments)
        elif self.most_exact != 0:
            announce(self.problem, arguments)
        if form:
            written = self._before_gate() if self.gate else self.out
            announce(quantiser_problem(form, self.x), arguments)
            announce(quantised_gemm(arguments, self.names, self.weight, written, form)[0], arguments)
            if self.gate:
                announce(self.gate.stage(written, self.out[1].shape[1], self.out[1].dtype).problem, arguments)

    def stream_fields(self, share: float = 1) -> dict[str, Any]:
        """Product in streamed.cuh. L2 is asked for `share` times the usual part of the weight ahead of time."""
        matrix, (name, out) = self.weight.matrix, self.out
        affordable = align(round(self.arguments.gpu.read_gb_s * 1e3 * PREFETCH_US * share / matrix.n), 128)
        fields = {"weight": self.weight.fields, "out": name, "out_stride": byte_strides(out)[0], "limit": self._limit}
        return fields | {"prefetch_bytes": 0 if matrix.is_ragged else min(affordable, matrix.row_bytes)}

    @property
    def _limit(self) -> float:
        return (self.gate and self.gate.limit) or inf

    def _tiled(self, plan: LinearTilePlan, x: Named) -> list[Launch]:
        arguments, (name, out) = self.arguments, self.out
        (batches, batch_rows), cut = plan.batches(len(out)), costs.best_cut(plan, self.problem, arguments.gpu)
        arguments.scratch(parts := f"{name} in parts", (cut.parts, batch_rows, plan.block_n), torch.float32)
        cuts = {"parts": parts if cut.parts else None, "m": len(out), "batch_rows": batch_rows, "batches": batches}
        shared = {
            "weight": self.weight.fields,
            "results": {"out": name, "stride": byte_strides(out)[0], "limit": self._limit},
            "cuts": cuts | {"whole_tiles": cut.whole_tiles, "splits": cut.splits},
        }
        jobs = cut.whole_tiles + cut.parts
        grid = jobs if plan.warps_k > 1 else min(jobs, arguments.sms * plan.blocks_per_sm)
        fields = {"tokens": plain_tokens(plan, x, min(batch_rows, len(out))), "jobs": jobs, "read_once": batches == 1}
        fields["ahead"] = plan.ahead_fields(min(grid, arguments.sms * plan.resident(arguments.gpu)), arguments.gpu)
        finish = [Launch(plan.finish, cut.cut_tiles * batch_rows // 8, shared)] if cut.parts else []
        return [Launch(plan, grid, shared | self.weight.tensor_maps(plan) | fields), *finish]

    def _quantised(self, form: TokenForm, feed: Feed) -> list[Launch]:
        arguments, out = self.arguments, self.out[1]
        written, gating = self.out, []
        if self.gate:
            written = self._before_gate()
            arguments.scratch(written[0], written[1].shape, written[1].dtype)
            gating = [self.gate.stage(written, out.shape[1], out.dtype).launch(arguments, self.out)]
        problem, operands = quantised_gemm(arguments, self.names, self.weight, written, form)
        return [gemm_launch(arguments, problem, operands._replace(**feed.operands(form))), *gating]

    def launches(self, feed: Feed) -> list[Launch]:
        name, x = feed.plain
        if form := self.form:
            return self._quantised(form, feed)
        if self._is_plain_gemm:
            problem, operands = plain_gemm(self.arguments, self.names, self.weight, self.out)
            return [gemm_launch(self.arguments, problem, operands._replace(a=(name, x[None])))]
        plan = choose(self.problem, self.arguments)
        if not isinstance(plan, LinearStreamPlan):
            return self._tiled(plan, feed.plain)
        fields = {"product": self.stream_fields(), "x": name, "x_stride": byte_strides(x)[0], "m": len(x)}
        return [Launch(plan, plan.blocks, fields)]
