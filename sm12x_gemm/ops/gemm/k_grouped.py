"""The GEMMs whose groups lie along K, as the gradients of experts' weights do: their calls, checks and launches."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.encoding import FP8
from ...base.environment import environment
from ...base.formats import FLOAT_TYPES, SCALE_TYPES, ScaleFormat
from ...base.integers import ceil_div
from ...core.arguments import Arguments, pair
from ...core.launch import Launch
from ...core.operation import operation
from .checks import check_outputs, check_scale_strides, is_whole_number, value_type, view
from .group_maps import MAPS, group_maps_launch
from .operands import Operands, empty_k_launch, gemm_launch, has_aligned_rows
from .problem import K_GROUPED_DEPTH, GemmProblem
from .recipes import SFA, SFB, recipe_sizes
from .transpose import check_strides, k_major, loads_transposed

MAX_TOTAL_K = 1 << 28


def _check_values(arguments: Arguments, name: str, form: str, k: int, rows_in_d: int) -> tuple[Tensor, int]:
    """A view as (1, M or N, K) unless the groups are stored whole, and that M or N."""
    if form != "nt":
        values = view(arguments, name, [FP8 if form == "tn" else torch.bfloat16], "km", "gmk")
        arguments.shape(name, (k, values.shape[1]), f"as ks adds up to {k}")
        check_strides(arguments, name, values)
        return values, values.shape[1]
    values = arguments.tensor(name, [FP8])
    if values.numel() != rows_in_d * k:
        raise arguments.error(
            f"{name} has {values.numel()} elements, but must have {rows_in_d} x {k}, as d has shape "
            f"{tuple(arguments.tensors['d'].shape)} and ks adds up to {k}."
        )
    arguments.contiguous(name)
    arguments.rows_aligned(name, values.view(-1))
    return values, rows_in_d


def _has_k_first(arguments: Arguments, name: str, mn: int, count: int) -> bool:
    """Tells (count, M or N) from its transpose. Where the shape is square, only the strides can do so.

    So the transpose is taken only with its first dimension contiguous, at any size. Otherwise a caller who passes it
    row-major would be misread at the one sum of ks that makes it square.
    """
    scales = arguments.tensors[name]
    may_be_k_first = scales.shape == (count, mn)
    may_be_transposed = scales.shape == (mn, count) and (scales.stride(0) == 1 or min(mn, count) <= 1)
    if may_be_k_first and may_be_transposed and mn > 1:
        raise arguments.error(
            f"{name} have the square shape {(mn, mn)} and strides {scales.stride()}, which do not tell which dimension "
            "is K. Pass them with K first and contiguous."
        )
    if not (may_be_k_first or may_be_transposed):
        raise arguments.error(
            f"{name} have shape {(mn, count)} and strides {scales.stride()}, but K must be their first dimension "
            "unless that one is contiguous. Pass their .T."
        )
    return may_be_k_first


def _check_scales(
    arguments: Arguments, name: str, form: str, mn: int, k: int, depth: int, words: int
) -> tuple[Tensor, ScaleFormat]:
    """A view as (1, M or N, scales), and their format."""
    scales = arguments.tensor(name, list(SCALE_TYPES), 2)
    kind = SCALE_TYPES[scales.dtype]
    count = words if kind == "packed" and depth == 128 else k // (128 if kind == "packed" else depth)
    # DeepGEMM's callers give these both ways round: with K first, or as the transposed view of such a tensor.
    shapes = [(count, mn), (mn, count)] if form == "tn" or kind == "packed" else [(mn, count)]
    if scales.shape not in shapes:
        raise arguments.error(
            f"{name} have shape {tuple(scales.shape)}, but {mn} x {k} values with {scales.dtype} scales for blocks of "
            f"1 x {depth} need {' or '.join(map(str, shapes))}."
        )
    is_k_first = len(shapes) == 2 and _has_k_first(arguments, name, mn, count)
    scales = (scales.T if is_k_first else scales)[None]
    check_scale_strides(arguments, name, scales)
    return scales, ScaleFormat(kind, 1, depth)


@operation("k_grouped_gemm", inputs=("a", "b", SFA, SFB, "c", "ks_tensor"), outputs=("d",))
def _k_grouped_gemm(arguments: Arguments, groups: int, k: int, words: int, form: str, recipe: Any) -> list[Launch]:
    """`form` is tn or nt for FP8, or bf16. `k` is the sum of ks, and `words` is as Gemm.k_words in gemm.cuh."""
    arguments.limit("the sum of ks", k, MAX_TOTAL_K)
    _, rows, columns = arguments.tensor("d", list(FLOAT_TYPES), 3).shape
    (a, m), (b, n) = _check_values(arguments, "a", form, k, rows), _check_values(arguments, "b", form, k, columns)
    c, d = check_outputs(arguments, "gmn", groups, m, n)
    arguments.tensor("ks_tensor", [torch.int32], 1)
    arguments.shape("ks_tensor", (groups,), "as ks has")
    arguments.contiguous("ks_tensor")
    operands, a_format, b_format = Operands(("a", a), ("b", b), ("d", d), ("c", c), layout="ks_tensor"), None, None
    if form != "bf16":
        *block_rows, depth = recipe_sizes(arguments, "recipe", recipe, "(gran_m, gran_n, gran_k)")
        if block_rows != [1, 1]:
            raise arguments.error(f"recipe is {recipe!r}, but must be (1, 1, 128) or (1, 1, 32).")
        sfa, a_format = _check_scales(arguments, SFA, form, m, k, depth, words)
        sfb, b_format = _check_scales(arguments, SFB, form, n, k, depth, words)
        operands = operands._replace(sfa=(SFA, sfa), sfb=(SFB, sfb))
    arguments.check_device()
    if not d.numel():
        return []

    problem = GemmProblem(
        m,
        n,
        K_GROUPED_DEPTH,
        a_format,
        b_format,
        value_type(b),
        FLOAT_TYPES[d.dtype],
        "k_grouped",
        groups,
        accumulate=c is not None,
        aligned=has_aligned_rows(d),
        invariant=environment().batch_invariant,
        a_transposed=form == "bf16" and loads_transposed(a),
        b_transposed=form == "bf16" and loads_transposed(b),
        stacked=form == "nt",
    )
    if not k:
        return [empty_k_launch(arguments, problem, operands._replace(a=("d", d), b=("d", d)))]
    blocks = k // (64 if form == "bf16" else 128)
    if problem.stacked:
        a, b = (values.view(-1)[: mn * 128].view(1, mn, 128) for values, mn in ((a, m), (b, n)))
        operands = operands._replace(a=("a", a), b=("b", b), group_maps=MAPS)
        gemm = gemm_launch(arguments, problem, operands, blocks, words)
        return [group_maps_launch(arguments, gemm, blocks), gemm]
    launches: list[Launch] = []
    if not problem.a_transposed:
        operands = operands._replace(a=k_major(arguments, "a", a, launches))
    if not problem.b_transposed:
        operands = operands._replace(b=k_major(arguments, "b", b, launches))
    return [*launches, gemm_launch(arguments, problem, operands, blocks, words)]


def checked_depths(call: str, ks: Any, multiple: int) -> list[int]:
    if not isinstance(ks, (list, tuple)) or not all(is_whole_number(k) for k in ks):
        raise TypeError(f"{call}: ks is {type(ks).__name__} {ks!r:.60}, but must be a list of ints.")
    depths = [k if isinstance(k, int) else operator.index(k) for k in ks]
    for group, k in enumerate(depths):
        if k < 0 or k % multiple:
            raise ValueError(f"{call}: ks[{group}] is {k}, but must be 0 or a positive multiple of {multiple}.")
    return depths


def _run(call: str, form: str, inputs: list[Any], d: Tensor, ks: Any, recipe: Any) -> None:
    depths = checked_depths(call, ks, 64 if form == "bf16" else 128)
    sizes = len(depths), sum(depths), sum([ceil_div(k, 512) for k in depths])
    _k_grouped_gemm(call, inputs, [d], (form, recipe), sizes)


def k_grouped_fp8_gemm_tn_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    """Writes d[g] = c[g] + a[rows of g].T @ b[rows of g], where the groups' rows follow one another.

    Args:
        a, b: FP8 values [sum(ks), M] and [sum(ks), N], and a scale for each 128 or 32 values of a column. The scales
            are [sum(ks) / depth, M or N], or as get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor packs them.
            Unless they are square, they may also be the .T of such a contiguous tensor.
        d: The output, bfloat16, float16 or float32 [G, M, N].
        ks: Each group's number of rows, a multiple of 128. It may be 0.
        ks_tensor: The same as int32 [G] on the device. The kernels follow this one, and clamp it to the operands.
        c: Added to the product. It has the shape and dtype of d, and may be d.
        recipe: (1, 1, 128) or (1, 1, 32).
        compiled_dims: DeepGEMM's hint, which has no effect.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or d overlaps an input.
    """
    call = "k_grouped_fp8_gemm_tn_contiguous"
    (a_values, sfa), (b_values, sfb) = pair(call, "a", a), pair(call, "b", b)
    _run(call, "tn", [a_values, b_values, sfa, sfb, c, ks_tensor], d, ks, recipe)


def k_grouped_fp8_gemm_nt_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    """As k_grouped_fp8_gemm_tn_contiguous, for flat values: each group's [M or N, ks[g]] whole, and then the next's.

    Scales that are not packed are [M or N, sum(ks) / depth].
    """
    call = "k_grouped_fp8_gemm_nt_contiguous"
    (a_values, sfa), (b_values, sfb) = pair(call, "a", a), pair(call, "b", b)
    _run(call, "nt", [a_values, b_values, sfa, sfb, c, ks_tensor], d, ks, recipe)


def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
) -> None:
    """As k_grouped_fp8_gemm_tn_contiguous, for plain bfloat16 tensors. Each of ks is a multiple of 64."""
    _run("k_grouped_bf16_gemm_tn_contiguous", "bf16", [a, b, None, None, c, ks_tensor], d, ks, None)
