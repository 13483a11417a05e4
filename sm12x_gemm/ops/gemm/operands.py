"""Turns a GEMM's checked operands into its launch."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ...base.formats import float_code
from ...base.integers import align
from ...core.arguments import Arguments, byte_strides, map_strides
from ...core.launch import Launch, Mapped, choose
from ...jit.driver import TensorMapShape
from .plan import GemmPlan, a_block_bytes, b_block_bytes
from .problem import GemmProblem
from .tile import GemmTilePlan


class Operands(NamedTuple):
    """Each is the name of an argument or a scratch tensor, and a view of it as (group, row, column) or None."""

    a: tuple[str, Tensor]
    b: tuple[str, Tensor]
    d: tuple[str, Tensor]
    c: tuple[str, Tensor | None] = ("", None)
    sfa: tuple[str, Tensor | None] = ("", None)
    sfb: tuple[str, Tensor | None] = ("", None)
    layout: str | None = None
    global_a: tuple[str, Tensor | None] = ("", None)  # NVFP4's, as (group, row)
    global_b: tuple[str, Tensor | None] = ("", None)
    group_maps: str | None = None


def has_aligned_rows(d: Tensor) -> bool:
    """Whether every row of a (group, row, column) view starts and ends on a 16-byte boundary."""
    return not any(x % 16 for x in (d.data_ptr(), d.shape[2] * d.element_size(), *byte_strides(d)[:2]))


def _tensor_map(name: str, tensor: Tensor, box_bytes: int, box_rows: int) -> Mapped:
    groups, rows, columns = tensor.shape
    group_stride, row_stride, _ = byte_strides(tensor)
    sizes, box = (columns * tensor.element_size(), rows, groups), (box_bytes, box_rows, 1)
    return Mapped(name, TensorMapShape(1, sizes, map_strides(row_stride, group_stride), box, box_bytes))


def _operand_map(name: str, values: Tensor, transposed: bool, box_bytes: int, box_rows: int) -> Mapped:
    return _tensor_map(name, values.mT, 128, 64) if transposed else _tensor_map(name, values, box_bytes, box_rows)


def _tile_maps(plan: GemmTilePlan, height: int, operands: Operands) -> dict[str, Mapped | None]:
    gemm, a_rows = plan.gemm, align(height, 16) // 2 if plan.paired else height
    return {
        "a": _operand_map(*operands.a, gemm.a_transposed, a_block_bytes(gemm), a_rows),
        "b": _operand_map(*operands.b, gemm.b_transposed, b_block_bytes(gemm), plan.block_n),
        "d": _tensor_map(*operands.d, 128, 16) if plan.staged else None,
    }


def gemm_launch(
    arguments: Arguments, problem: GemmProblem, operands: Operands, k_count: int = 0, k_words: int = 0
) -> Launch:
    """gemm.cuh describes the last two, which only the groupings along K have."""
    sms, c = arguments.sms, operands.c[1]
    plan: GemmPlan = choose(problem, arguments)
    geometry = plan.geometry(problem, arguments.gpu, sms, arguments.is_capped)
    fields: dict[str, Any] = {
        "layout": operands.layout,
        "group_maps": operands.group_maps,
        "m": operands.d[1].shape[1],
        "groups": problem.groups,
        "alignment": problem.alignment,
        "band": geometry.band,
        "prefetch": geometry.prefetch,
        "height": geometry.height,
        "c_type": 0 if c is None else float_code(c.dtype),
        "k_count": k_count,
        "k_words": k_words,
    }
    for field in ("a", "b", "sfa", "sfb", "c", "d", "global_a", "global_b"):
        name, view = getattr(operands, field)
        dimensions = ("group", "row", "k") if field.startswith("sf") else ("group", "row")
        fields[field] = None if view is None else name
        fields[f"{field}_strides"] = dict(
            zip(dimensions, [0] * 3 if view is None else byte_strides(view), strict=False)
        )
    if isinstance(plan, GemmTilePlan):
        fields = {**_tile_maps(plan, geometry.height, operands), "gemm": fields}
    return Launch(plan, geometry.grid, fields)


def empty_k_launch(arguments: Arguments, problem: GemmProblem, operands: Operands) -> Launch:
    """Writes c or zeros. Only the stream kernel can, and with nothing to multiply any types will do."""
    grouping = problem.grouping if problem.has_fixed_k else "batched"
    plain = replace(problem, k=0, sfa=None, sfb=None, b_type="bf16", a_fp4=False, grouping=grouping)
    return gemm_launch(arguments, replace(plain, a_transposed=False, b_transposed=False, stacked=False), operands)
