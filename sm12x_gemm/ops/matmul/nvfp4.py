"""The GEMM of an NVFP4 weight with tokens that are quantised to NVFP4 too. Experts use this as well."""

from typing import Any

from torch import Tensor

from ...base.environment import environment
from ...base.formats import FLOAT_TYPES, NVFP4_SCALES
from ...core.arguments import Arguments
from ...core.launch import Launch
from ..gemm.checks import check_scale_strides
from ..gemm.nvfp4 import has_whole_words
from ..gemm.operands import Operands, gemm_launch, has_aligned_rows
from ..gemm.problem import NVFP4_K_MULTIPLE, GemmProblem
from ..quantise.nvfp4 import Nvfp4Rows
from .operand import Operand, WeightNames


def check_takes_nvfp4_tokens(arguments: Arguments, names: WeightNames, weight: Operand) -> None:
    if weight.scales is None or weight.matrix.scales != NVFP4_SCALES:
        raise arguments.error(f"quantize_input is True, but must be False unless {names.values} is NVFP4.")
    if weight.matrix.k % NVFP4_K_MULTIPLE:
        raise arguments.error(
            f"{names.values} has a K of {weight.matrix.k}, but with quantize_input=True an NVFP4 weight needs a "
            f"multiple of {NVFP4_K_MULTIPLE}."
        )
    if not has_whole_words(weight.scales):
        raise arguments.error(
            f"{names.scales} has strides {arguments.tensors[names.scales].stride()}, but with quantize_input=True its "
            "rows must be aligned to 4 bytes."
        )
    check_scale_strides(arguments, names.scales, weight.scales)
    if arguments.tensors[names.bias] is not None:
        arguments.rows_contiguous(names.bias)


def nvfp4_product(
    arguments: Arguments,
    tokens: Nvfp4Rows,
    names: WeightNames,
    weight: Operand,
    out: tuple[str, Tensor],
    expert_ends: str | None = None,
    finishes: bool = True,
) -> Launch:
    """`out` is a view as (1, row, column). Unless it `finishes`, the weight's global scales and bias are left out."""
    (groups, n, _), m, parts = weight.values.shape, out[1].shape[1], dict[str, Any](tokens.operands)
    if finishes and (global_scales := arguments.tensors[names.globals]) is not None:
        parts["global_b"] = names.globals, global_scales.reshape(groups, -1).expand(groups, n)
    if finishes and (bias := arguments.tensors[names.bias]) is not None:
        parts["c"] = names.bias, bias.view(groups, 1, n).expand(groups, m, n)
    problem = GemmProblem(
        m,
        n,
        weight.matrix.k,
        NVFP4_SCALES,
        NVFP4_SCALES,
        "e2m1",
        FLOAT_TYPES[out[1].dtype],
        "psum" if expert_ends else "dense",
        groups,
        alignment=1 if expert_ends else 128,
        accumulate="c" in parts,
        aligned=has_aligned_rows(out[1]),
        invariant=environment().batch_invariant,
        a_fp4=True,
    )
    b, sfb = (names.values, weight.values), (names.scales, weight.scales)
    return gemm_launch(arguments, problem, Operands(b=b, sfb=sfb, d=out, layout=expert_ends, **parts))
