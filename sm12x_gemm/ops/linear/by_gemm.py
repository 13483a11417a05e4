"""The routes of `linear` through the GEMM's kernels: for bf16 weights, and for tokens that are quantised first."""

from dataclasses import replace

import torch
from torch import Tensor

from ...base.encoding import FP8, LAYER_FLOOR
from ...base.environment import environment
from ...base.formats import FLOAT32_ROWS, FLOAT_TYPES, NVFP4_SCALES, SCALE_TYPES, ScaleFormat
from ...base.integers import align, ceil_div
from ...core.arguments import Arguments
from ...core.launch import Launch
from ...core.problem import Problem
from ..gemm.checks import check_scale_strides
from ..gemm.nvfp4 import has_whole_words
from ..gemm.operands import Operands, gemm_launch, has_aligned_rows
from ..gemm.problem import GemmProblem
from ..matmul.operand import Operand, WeightNames, check_scales
from ..matmul.tokens import token_form
from ..quantise.calls import quantise_launches
from ..quantise.problem import QuantiseProblem
from ..quantise.rows import QuantisedRows, quantise_rows, rows_problem

NAMES = WeightNames("weight", "weight_scales", "global_scale", "the weight's zeros", "bias")


def _plain_gemm(arguments: Arguments, weight: Operand, x: Tensor, out: Tensor) -> tuple[GemmProblem, Operands]:
    (m, k), n, bias = x.shape, weight.matrix.n, arguments.tensors[NAMES.bias]
    if bias is not None:
        arguments.contiguous(NAMES.bias)
    c = NAMES.bias, None if bias is None else bias.expand(1, m, n)
    problem = GemmProblem(
        m=m,
        n=n,
        k=k,
        sfa=None,
        sfb=None,
        b_type="bf16",
        out_type=FLOAT_TYPES[out.dtype],
        accumulate=bias is not None,
        aligned=has_aligned_rows(out[None]),
        invariant=environment().batch_invariant,
    )
    return problem, Operands(a=("x", x[None]), b=(NAMES.values, weight.values), d=("out", out[None]), c=c)


def unquantised(arguments: Arguments, weight: Operand, x: Tensor, out: Tensor) -> Launch:
    """For a bf16 weight. With an empty K it writes the bias or zeros, whatever the weight's format."""
    return gemm_launch(arguments, *_plain_gemm(arguments, weight, x, out))


class QuantisedRoute:
    """A quantiser and then a GEMM. Making one checks the weight's scales, and asks for no scratch yet."""

    def __init__(self, arguments: Arguments, weight: Operand, x: Tensor, out: Tensor) -> None:
        self.arguments, self.x, self.form = arguments, x, token_form(weight.matrix)
        problem, operands = _plain_gemm(arguments, weight, x, out)
        scales, (rows, depth) = check_scales(
            arguments, NAMES.scales, arguments.tensors[NAMES.values], weight.matrix.format
        )
        check_scale_strides(arguments, NAMES.scales, scales := scales[None])
        self.problem, self.operands = (
            replace(problem, b_type=weight.matrix.type),
            operands._replace(sfb=(NAMES.scales, scales)),
        )
        if self.form.type == "e4m3":
            sfb = ScaleFormat(SCALE_TYPES[scales.dtype], rows, depth)
            self.problem = replace(self.problem, sfa=FLOAT32_ROWS, sfb=sfb, whole_rows=self.form.by_row)
            return
        if not has_whole_words(scales):
            raise arguments.error(
                f"{NAMES.scales} has strides {scales.stride()[1:]}, but where tokens are quantised its rows must be "
                "aligned to 4 bytes."
            )
        self.problem = replace(self.problem, sfa=NVFP4_SCALES, sfb=NVFP4_SCALES, a_fp4=True)
        if (given := arguments.tensors[NAMES.globals]) is not None:
            self.operands = self.operands._replace(global_b=(NAMES.globals, given.reshape(1, -1).expand(1, problem.n)))

    @property
    def problems(self) -> tuple[Problem, Problem]:
        by_row = self.form.by_row
        return rows_problem(self.form, self.x) if by_row else QuantiseProblem(FLOAT_TYPES[self.x.dtype]), self.problem

    def _in_blocks(self) -> tuple[list[Launch], Operands]:
        arguments, (m, k) = self.arguments, self.x.shape
        values = arguments.scratch("values", (m, k), FP8)
        # A K block's scales lie side by side. In rows, each would take a turn of the pipe that also feeds the MMAs.
        scales = arguments.scratch("scales", (ceil_div(k, 128), align(m, 8)), torch.float32)[:, :m].T
        operands = self.operands._replace(a=("values", values[None]), sfa=("scales", scales[None]))
        return quantise_launches(arguments, self.x, scales, floor=LAYER_FLOOR), operands

    def _by_row(self) -> tuple[list[Launch], Operands]:
        (m, k), form = self.x.shape, self.form
        rows = QuantisedRows.in_scratch(self.arguments, "quantised", form, m, k)
        (name, scales), (fine_name, fine) = rows.scales, rows.fine_scales
        operands = self.operands._replace(a=(rows.values[0], rows.values[1][None, :, : k * form.bits // 8]))
        if form.type == "e2m1":
            operands = operands._replace(sfa=(fine_name, fine[None]), global_a=(name, scales.T))
        else:
            operands = operands._replace(sfa=(name, scales.expand(1, m, ceil_div(k, 128))))
        return [quantise_rows(self.arguments, form, self.x, rows)], operands

    def launches(self) -> list[Launch]:
        quantising, operands = self._by_row() if self.form.by_row else self._in_blocks()
        return [*quantising, gemm_launch(self.arguments, self.problem, operands)]
