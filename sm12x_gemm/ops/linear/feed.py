"""The launches that bring a call's tokens into each form that its products take."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...base.encoding import FP8, LAYER_FLOOR
from ...base.formats import FLOAT_TYPES
from ...base.integers import align, ceil_div
from ...core.arguments import Arguments
from ...core.launch import Launch, choose
from ...core.problem import Problem
from ..matmul.norm import row_fields
from ..quantise.calls import quantise_launches
from ..quantise.problem import QuantiseProblem
from ..quantise.rows import QuantisedRows, TokenForm, rows_problem
from .tokens import TokensPlan, TokensProblem

Named = tuple[str, Tensor]  # an argument or a scratch tensor


@dataclass(frozen=True)
class Stage:
    """A norm or a gate that makes tokens."""

    problem: TokensProblem  # as if nothing were quantised
    source: dict[str, Any]  # the kernel's fields
    rows: int
    out: Named | None = None  # where the caller wants them

    def launch(self, arguments: Arguments, out: Named | None, form: TokenForm | None = None, **more: Any) -> Launch:
        plan: TokensPlan = choose(replace(self.problem, tokens=form), arguments)
        fields = {"source": self.source, "out": row_fields(*out or ("", None))}
        return Launch(plan, self.rows * plan.chunks, fields | more)


def quantiser_problem(form: TokenForm, x: Tensor) -> Problem:
    return rows_problem(form, x) if form.by_row else QuantiseProblem(FLOAT_TYPES[x.dtype])


class Feed:
    """`forms` has each product's, or None for 16 bits. A stage quantises to the first as it makes the tokens."""

    def __init__(
        self, arguments: Arguments, given: Named, forms: Iterable[TokenForm | None], stage: Stage | None = None
    ) -> None:
        self._name, x = given
        self._arguments, self._shape = arguments, (len(x), stage.problem.k if stage else x.shape[1])
        distinct = list(dict.fromkeys(forms))
        self._rows = {form: self._scratch(form) for form in distinct if form}
        others, self.launches, self.plain = list(self._rows), [], given
        if stage:
            form, out, more = others.pop(0) if others else None, stage.out, {}
            if form:
                more = {"quantised": self._rows[form].fields, "scale_stride": self._rows[form].scales[1].stride(1)}
            if not out and (len(distinct) > 1 or not form):
                out = "tokens", arguments.scratch("tokens", self._shape, x.dtype)
            self.launches.append(stage.launch(arguments, out, form, **more))
            self.plain = out or self.plain
        for form in others:
            self.launches += self._quantise(form, self._rows[form])

    def _scratch(self, form: TokenForm) -> QuantisedRows:
        arguments, (m, k) = self._arguments, self._shape
        if form.by_row:
            return QuantisedRows.in_scratch(arguments, f"{self._name} as {form.type}", form, m, k)
        names = f"{self._name}'s values", f"{self._name}'s scales"
        values = names[0], arguments.scratch(names[0], (m, k), FP8)
        # A K block's scales lie side by side. In rows, each would take a turn of the pipe that also feeds the MMAs.
        scales = names[1], arguments.scratch(names[1], (ceil_div(k, 128), align(m, 8)), torch.float32)[:, :m].T
        return QuantisedRows(values=values, fine_scales=values, scales=scales, k=k)

    def _quantise(self, form: TokenForm, to: QuantisedRows) -> list[Launch]:
        name, x = self.plain
        if form.by_row:
            return [Launch(choose(rows_problem(form, x), self._arguments), len(x), to.quantiser_fields(x, name))]
        names = name, to.values[0], to.scales[0]
        return quantise_launches(self._arguments, x, to.scales[1], floor=LAYER_FLOOR, names=names)

    def operands(self, form: TokenForm) -> dict[str, Any]:
        """The quantised tokens, as fields of a GEMM's Operands."""
        rows, (m, k) = self._rows[form], self._shape
        (name, scales), (fine_name, fine) = rows.scales, rows.fine_scales
        values = {"a": (rows.values[0], rows.values[1][None, :, : k * form.bits // 8])}
        if form.type == "e2m1":
            return values | {"sfa": (fine_name, fine[None]), "global_a": (name, scales.T)}
        return values | {"sfa": (name, scales.expand(1, m, ceil_div(k, 128)))}
