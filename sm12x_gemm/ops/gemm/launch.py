"""Checks the arguments of any GEMM whose K is one for all rows, and turns them into launches."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...base.encoding import FP4, FP4_STORAGE, FP8
from ...base.environment import environment
from ...base.formats import FLOAT_TYPES, NVFP4_SCALES, SCALE_TYPES, ScaleFormat
from ...core.arguments import Arguments
from ...core.launch import Launch, announce
from ...core.operation import operation
from . import nvfp4
from .axes import Axes, is_mn_major, matrix_size
from .checks import check_outputs, check_scale_strides, value_type, view
from .nvfp4 import GLOBAL_A, GLOBAL_B
from .operands import Operands, empty_k_launch, gemm_launch, has_aligned_rows
from .padding import zero_padding
from .problem import K_MULTIPLES, MAX_GROUPS, MAX_K, NVFP4_K_MULTIPLE, GemmProblem, Grouping, Heads
from .recipes import SFA, SFB, scale_formats
from .transpose import TransposeProblem, check_one_side_contiguous, check_strides, k_major, loads_transposed
from .variant import Values, Variant

_VALUE_DTYPES = {"fp8": (FP8, FP4), "nvfp4": FP4_STORAGE, "bf16": (torch.bfloat16,)}


def _check_values(arguments: Arguments, axes: Axes, form: Values) -> tuple[Tensor, Tensor]:
    a = view(arguments, "a", _VALUE_DTYPES[form], axes.a, "gmk")
    b = view(arguments, "b", _VALUE_DTYPES[form], axes.b, "gnk")
    # The K of FP4 values follows from which side is contiguous.
    check_one_side_contiguous(arguments, "a", a)
    check_one_side_contiguous(arguments, "b", b)
    given_a, given_b = (tuple(arguments.tensors[name].shape) for name in "ab")
    k, types = matrix_size(a)[1], {"b": value_type(b), "a": value_type(a)}
    if matrix_size(b)[1] != k or ("g" in axes.a and len(a) != len(b)):
        packing = " (FP4 has two values in a byte, along its contiguous dimension)" if "e2m1" in types.values() else ""
        same = "K and the number of groups" if "g" in axes.a else "K"
        raise arguments.error(
            f"a has shape {given_a} and b has shape {given_b}, but they must agree on {same}{packing}."
        )
    for name, kind in types.items():
        multiple, called = (NVFP4_K_MULTIPLE, "NVFP4") if form == "nvfp4" else (K_MULTIPLES[kind], kind)
        if k % multiple:
            raise arguments.error(
                f"a has shape {given_a}, but K must be a multiple of {multiple} when {name} is {called}."
            )
    arguments.limit("K (the columns of a)", k, MAX_K)
    arguments.limit("the number of groups in b", len(b), MAX_GROUPS)
    return a, b


def _check_heads(arguments: Arguments, splits: Any, n: int) -> Heads:
    if not (isinstance(splits, tuple) and len(splits) == 3 and all(type(x) is int and x >= 0 for x in splits)):
        raise arguments.error(f"head_splits is {splits!r}, but must be (left, middle, right), none negative.")
    heads = Heads(*splits)
    if not heads.left + heads.right or n % (heads.left + heads.right):
        raise arguments.error(f"head_splits is {splits!r}, but left + right must divide the {n} rows of b.")
    return heads


def _check_scales(
    arguments: Arguments, axes: Axes, form: Values, operands: Operands, recipes: Any
) -> tuple[Operands, ScaleFormat, ScaleFormat]:
    """The operands with their scales, and the formats of those."""
    (_, a), (_, b), dtypes = operands.a, operands.b, [FP8] if form == "nvfp4" else list(SCALE_TYPES)
    (m, k), (n, _) = matrix_size(a), matrix_size(b)
    sfa, sfb = view(arguments, SFA, dtypes, axes.a, "gmk"), view(arguments, SFB, dtypes, axes.b, "gnk")
    check_scale_strides(arguments, SFA, sfa)
    check_scale_strides(arguments, SFB, sfb)
    operands = operands._replace(sfa=(SFA, sfa), sfb=(SFB, sfb))
    if form != "nvfp4":
        return operands, *scale_formats(arguments, sfa, sfb, m, n, k, (len(a), len(b)), recipes)
    nvfp4.check_block_scales(arguments, SFA, sfa, (len(a), m, k))
    nvfp4.check_block_scales(arguments, SFB, sfb, (len(b), n, k))
    global_a = nvfp4.global_scales(arguments, GLOBAL_A, len(a) if "g" in axes.a else None, m)
    global_b = nvfp4.global_scales(arguments, GLOBAL_B, len(b) if "g" in axes.b else None, n)
    return operands._replace(global_a=(GLOBAL_A, global_a), global_b=(GLOBAL_B, global_b)), NVFP4_SCALES, NVFP4_SCALES


def _check_layout(arguments: Arguments, grouping: Grouping, m: int, groups: int) -> str:
    """Checks the tensor that tells the groups' rows, and returns its name in this call."""
    arguments.rename("layout", layout := "masked_m" if grouping == "masked" else "grouped_layout")
    if grouping not in ("dense", "batched"):
        arguments.tensor(layout, [torch.int32], 1)
        length, reason = (m, "(an expert for each row)") if grouping == "indexed" else (groups, "(one a group)")
        arguments.shape(layout, (length,), reason)
        arguments.contiguous(layout)
    return layout


def _launches(
    arguments: Arguments, expected_m: int, fields: Any, form: Values, alignment: int, head_splits: Any, recipes: Any
) -> list[Launch]:
    """`fields` are those of a Variant. `recipes` holds recipe, recipe_a and recipe_b, or is None if none is given."""
    variant = Variant(*fields)
    axes, grouping = Axes.parse(variant.order), variant.grouping
    a, b = _check_values(arguments, axes, form)
    groups, (m, k), (n, _) = len(b), matrix_size(a), matrix_size(b)
    heads = _check_heads(arguments, head_splits, n) if variant.skips_heads else None
    c, d = check_outputs(arguments, axes.d, groups, m, heads.width_of_d(n) if heads else n)
    check_strides(arguments, "a", a)
    check_strides(arguments, "b", b)
    layout = _check_layout(arguments, grouping, m, groups)
    operands, sfa, sfb = Operands(("a", a), ("b", b), c=("c", c), d=("d", d), layout=layout), None, None
    if form != "bf16":
        operands, sfa, sfb = _check_scales(arguments, axes, form, operands, recipes or (None, None, None))
    arguments.check_device()
    if not d.numel():
        return []
    launches = [zero_padding(arguments, groups, alignment, grouping == "psum")] if variant.zeroes_padding else []
    if not groups:
        return launches

    problem = GemmProblem(
        min(max(expected_m, 1), m) if grouping == "masked" else m,
        n,
        k,
        sfa,
        sfb,
        value_type(b),
        FLOAT_TYPES[d.dtype],
        grouping,
        groups,
        alignment,
        accumulate=c is not None,
        aligned=has_aligned_rows(d) and (not heads or heads.are_multiples_of(8)),
        b_transposed=loads_transposed(b),
        invariant=variant.invariant or environment().batch_invariant,
        a_fp4=value_type(a) == "e2m1",
        heads=heads,
    )
    if not k and problem.needs_tiles:
        return [*launches, empty_k_launch(arguments, problem, operands)]
    if form == "bf16" and k and is_mn_major(a) and not problem.has_padding:
        # Whether A can stay as it is changes with M, and a manifest must cover every M.
        for each in (problem, transposed := replace(problem, a_transposed=True), TransposeProblem(16)):
            announce(each, arguments)
        problem = transposed if loads_transposed(a) else problem
    if not problem.a_transposed:
        operands = operands._replace(a=k_major(arguments, "a", a, launches))
    if not problem.b_transposed:
        operands = operands._replace(b=k_major(arguments, "b", b, launches))
    return [*launches, gemm_launch(arguments, problem, operands)]


# NVFP4 has an operation of its own, so that its two more tensors cost other calls no time.
gemm = operation("gemm", ("a", "b", SFA, SFB, "c", "layout"), ("d",))(_launches)
nvfp4_gemm = operation("nvfp4_gemm", ("a", "b", SFA, SFB, GLOBAL_A, GLOBAL_B, "c", "layout"), ("d",))(_launches)
