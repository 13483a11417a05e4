"""The routes of `linear` through the GEMM's kernels: for bf16 weights, and for tokens that are quantised first."""

from dataclasses import replace

from ...base.environment import environment
from ...base.formats import FLOAT32_ROWS, FLOAT_TYPES, NVFP4_SCALES, SCALE_TYPES, ScaleFormat
from ...core.arguments import Arguments
from ..gemm.checks import check_scale_strides
from ..gemm.nvfp4 import has_whole_words
from ..gemm.operands import Operands, has_aligned_rows
from ..gemm.problem import GemmProblem
from ..matmul.operand import Operand, WeightNames, check_scales
from ..quantise.rows import TokenForm
from .feed import Named


def plain_gemm(arguments: Arguments, names: WeightNames, weight: Operand, out: Named) -> tuple[GemmProblem, Operands]:
    """For a bf16 weight. With an empty K it writes the bias or zeros, whatever the format. The operands lack `a`."""
    (m, n), bias = out[1].shape, arguments.tensors[names.bias]
    if bias is not None:
        arguments.contiguous(names.bias)
    problem = GemmProblem(
        m=m,
        n=n,
        k=weight.matrix.k,
        sfa=None,
        sfb=None,
        b_type="bf16",
        out_type=FLOAT_TYPES[out[1].dtype],
        accumulate=bias is not None,
        aligned=has_aligned_rows(out[1][None]),
        invariant=environment().batch_invariant,
    )
    b, c = (names.values, weight.values), (names.bias, None if bias is None else bias.expand(1, m, n))
    return problem, Operands(a=b, b=b, d=(out[0], out[1][None]), c=c)


def quantised_gemm(
    arguments: Arguments, names: WeightNames, weight: Operand, out: Named, form: TokenForm
) -> tuple[GemmProblem, Operands]:
    """The same for tokens in this form. It checks that the GEMM can read the weight's scales."""
    problem, operands = plain_gemm(arguments, names, weight, out)
    scales, block = check_scales(arguments, names.scales, arguments.tensors[names.values], weight.matrix.format)
    check_scale_strides(arguments, names.scales, scales := scales[None])
    problem = replace(problem, b_type="e2m1" if weight.matrix.bits == 4 else "e4m3")
    operands = operands._replace(sfb=(names.scales, scales))
    if form.type == "e4m3":
        sfb = ScaleFormat(SCALE_TYPES[scales.dtype], *block)
        return replace(problem, sfa=FLOAT32_ROWS, sfb=sfb, whole_rows=form.by_row), operands
    if not has_whole_words(scales):
        raise arguments.error(
            f"{names.scales} has strides {scales.stride()[1:]}, but where tokens are quantised its rows must be "
            "aligned to 4 bytes."
        )
    if (given := arguments.tensors[names.globals]) is not None:
        operands = operands._replace(global_b=(names.globals, given.reshape(1, -1).expand(1, problem.n)))
    return replace(problem, sfa=NVFP4_SCALES, sfb=NVFP4_SCALES, a_fp4=True), operands
