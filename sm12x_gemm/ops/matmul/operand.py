"""Checks a weight's tensors, as a checkpoint holds them, and describes them to the kernels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.encoding import FLOATS, FP8
from ...base.formats import MXFP4_SCALES, SCALE_TYPES, FloatType, ScaleFormat, ScaleType, float_code
from ...base.integers import ceil_div
from ...core.arguments import Arguments, byte_strides, map_strides
from ...core.launch import Mapped
from ...core.parameters import I32, I64, POINTER, Struct
from ...jit.driver import TensorMapShape
from ...weights.formats import FORMATS, VALUE_DTYPES, Block, Format, format_of_tensors, is_swizzled
from ..gemm.problem import MAX_K, MAX_N
from .matrix import WIDE_BYTES, Matrix
from .tile import MatmulTilePlan

_STRIDES = (
    *("expert_stride", "row_stride"),
    *("scale_expert_stride", "scale_row_stride", "scale_k_stride"),
    *("zero_expert_stride", "zero_row_stride", "zero_k_stride"),
    *("global_expert_stride", "global_part_stride", "global_row_stride"),
    *("bias_expert_stride", "bias_row_stride"),
)
_SCALE_TYPES: dict[torch.dtype, ScaleType] = {**SCALE_TYPES, torch.float16: "f16", FP8: "e4m3"}
# Weight in weight.cuh.
WEIGHT_FIELDS = Struct(
    values=POINTER,
    scales=POINTER,
    zeros=POINTER,
    globals=POINTER,
    bias=POINTER,
    **dict.fromkeys(_STRIDES, I64),
    bias_type=I32,
    up_rows_gap=I32,
)


class WeightNames(NamedTuple):
    """The names of a weight's tensors among a call's arguments."""

    values: str
    scales: str
    globals: str
    zeros: str
    bias: str


def _has_whole_blocks(scales: Tensor, size: int) -> bool:
    """Whether one aligned copy of `size` bytes gets a row's neighbouring entries."""
    is_aligned = not any(offset % size for offset in (scales.data_ptr(), *byte_strides(scales)[:2]))
    return is_aligned and (scales.dtype == torch.int32 or scales.stride(2) == 1)


@dataclass(frozen=True)
class Operand:
    """A checked weight."""

    matrix: Matrix
    values: Tensor  # a view as [experts, N, bytes]
    scales: Tensor | None  # a view with one for each block, as [experts, rows, columns]
    zeros: Tensor | None  # a view like that of the scales
    fields: dict[str, Any]

    @property
    def whole_scales(self) -> bool:
        matrix = self.matrix
        if not matrix.could_have_whole_scales or matrix.swizzled:
            return False
        wide, narrow = (WIDE_BYTES, matrix.whole_zero_bytes), (matrix.block_scale_bytes, 128 // matrix.scale_depth)
        tables = zip((self.scales, self.zeros), wide if matrix.could_have_wide_scales else narrow, strict=True)
        return all(table is None or _has_whole_blocks(table, size) for table, size in tables)

    def tensor_maps(self, plan: MatmulTilePlan) -> dict[str, Mapped | None]:
        """For the tile kernel: one of all rows, or one of the gate rows and one of the up rows."""
        if self.matrix.is_ragged:  # the kernel copies such rows without TMA
            return {"first_half": None, "second_half": None}
        if not plan.is_gated:
            return {"first_half": self._tensor_map(plan.block_n, plan.stage_k, slice(None)), "second_half": None}
        width, alternate = self.matrix.n // 2, plan.activation == "swigluoai"
        halves = (slice(0, None, 2), slice(1, None, 2)) if alternate else (slice(width), slice(width, None))
        first, second = (self._tensor_map(plan.block_n // 2, plan.stage_k, rows) for rows in halves)
        return {"first_half": first, "second_half": second}

    def _tensor_map(self, box_rows: int, stage_k: int, rows: slice) -> Mapped:
        view, box_bytes = self.values[:, rows], min(128, stage_k * self.matrix.bits // 8)
        (experts, count, row_bytes), (expert_stride, row_stride, _) = view.shape, byte_strides(view)
        strides, box = map_strides(row_stride, expert_stride), (box_bytes, box_rows, 1)
        # Pieces of 256 bytes made 4-bit weights up to 6% slower on an H100, and quantised FP8 experts 3% faster.
        fetch_bytes = 128 if self.matrix.bits == 4 else 256
        shape = TensorMapShape(1, (row_bytes, count, experts), strides, box, box_bytes, fetch_bytes)
        return Mapped(self.fields["values"], shape, int(view.storage_offset() - self.values.storage_offset()))


def check_scales(arguments: Arguments, name: str, values: Tensor, format: Format) -> tuple[Tensor, Block]:
    """A view of the scales with one for each block, and that block."""
    (n, k), scales = format.size(values), arguments.tensor(name, format.scale_dtypes)
    if scales.dtype == torch.int32 and scales.shape == (*values.shape[:-1], 1) and 32 < k <= 128:
        raise arguments.error(
            f"{name} has one packed word for each row of {k} values, which may hold one scale or one for each 32 "
            "values. Pass them as uint8 or float32, whose shape tells."
        )
    if (found := format.block_scales(scales, values)) is None:
        (rows, depth), *others = format.blocks
        usual = (*values.shape[:-2], ceil_div(n, rows), ceil_div(k, depth))
        needs = f"one scale for each block of {rows} x {depth} {usual}"
        if format.is_integer:
            needs = (
                f"one scale for each group of 32, 64 or 128 values that divides a row, as in {usual}, or for each row"
            )
        elif others:
            needs += (
                f", {', '.join(f'{rows} x {depth}' for rows, depth in others)}, for each row, or for the whole weight"
            )
        raise arguments.error(f"{name} has shape {tuple(scales.shape)}, but a {n} x {k} weight needs {needs}.")
    if scales.dtype == FP8:
        arguments.rows_contiguous(name)
        if k % 32 == 0 and any(offset % 2 for offset in (scales.data_ptr(), *byte_strides(scales)[:-1])):
            raise arguments.error(f"{name} has strides {scales.stride()}, but its rows must start on even addresses.")
    return found


def _check_scales_by_part(arguments: Arguments, name: str, values: Tensor, format: Format) -> tuple[Tensor, Block]:
    """As `check_scales`, for [experts, 2, rows, columns], in which the gate rows and the up rows each start a block."""
    (n, k), scales = format.size(values), arguments.tensor(name, format.scale_dtypes)
    found = scales.shape[1] == 2 and format.block_scales(scales[:, 0], values[:, : n // 2])
    if not found or found[1][0] == 1 or found[0].shape != scales[:, 0].shape:
        usual = (len(values), 2, ceil_div(n // 2, 128), ceil_div(k, 128))
        raise arguments.error(
            f"{name} has shape {tuple(scales.shape)}, but with four dimensions must have a scale for each square block "
            f"of the gate rows and of the up rows, as in {usual}."
        )
    arguments.contiguous(name)
    return scales.flatten(1, 2).view(found[0].dtype), found[1]


def _check_swizzled_scales(arguments: Arguments, name: str) -> tuple[Tensor, Block]:
    """As `check_scales`. The view has a row for each 128 of the weight's, and a column for each 64 elements."""
    scales = arguments.tensor(name, [FP8])
    arguments.contiguous(name)
    arguments.rows_aligned(name, scales.flatten(-3))
    return scales[..., 0, 0, 0], (1, 16)


def _check_zeros(arguments: Arguments, names: WeightNames, values: Tensor, format: Format) -> Tensor:
    """A view like that of the scales."""
    zeros = arguments.tensor(names.zeros, [torch.uint8])
    arguments.shape(names.zeros, arguments.tensors[names.scales].shape, f"as {names.scales} has")
    found = format.block_scales(zeros, values)
    assert found
    return found[0]


def _check_rows(arguments: Arguments, name: str, matrix: Matrix) -> None:
    if not matrix.is_ragged:
        return arguments.rows_aligned(name)
    arguments.rows_contiguous(name)
    values = arguments.tensors[name]
    if any(offset % 8 for offset in (values.data_ptr(), *byte_strides(values)[:-1])):
        raise arguments.error(
            f"{name} has strides {values.stride()} and starts {values.data_ptr() % 8} bytes past an 8-byte boundary, "
            "but its rows must be aligned to 8 bytes. Pass a contiguous copy."
        )


def _global_strides(scales: Tensor, values: Tensor, parts: int) -> tuple[int, int, int] | None:
    """The strides for experts, parts and rows, if there is one scale for each of one of those."""
    experts, n = values.shape[:-2], values.shape[-2]
    if scales.shape[: len(experts)] != experts:
        return None
    shape, strides = scales.shape[len(experts) :], byte_strides(scales)
    by_expert, along = strides[0] if experts else 0, strides[len(experts)] if shape else 0
    if shape.numel() == 1 or shape in ((n,), (n, 1)):
        return by_expert, 0, along
    return (by_expert, along, 0) if shape == (parts,) else None


def check_weight(
    arguments: Arguments, names: WeightNames, format_name: str | None, dims: int, x_type: FloatType, parts: int = 1
) -> Operand:
    """`dims` is 3 for experts. `parts` is 2 for gate and up rows, each of which may have a global scale."""
    values = arguments.tensor(names.values, FORMATS[format_name].value_dtypes if format_name else VALUE_DTYPES, dims)
    format = FORMATS[format_name] if format_name else format_of_tensors(values, arguments.tensors[names.scales])
    n, k = format.size(values)
    if k % format.k_multiple:
        raise arguments.error(
            f"{names.values} holds {n} x {k} values, but K must be a multiple of {format.k_multiple}."
        )
    arguments.limit(f"N (the rows of {names.values})", n, MAX_N)
    arguments.limit(f"K (the columns of {names.values})", k, MAX_K)
    given, has_zeros = arguments.tensors[names.scales], arguments.tensors[names.zeros] is not None
    matrix = Matrix(n, k, format.value_type, None, x_type, has_zeros, is_swizzled(format, given, values))
    _check_rows(arguments, names.values, matrix)

    scales, zeros, global_name, global_strides, gap = None, None, names.globals, None, 0
    if not format.scale_dtypes:
        if given is not None or x_type != format.value_type:
            raise arguments.error(
                f"{names.values} is {values.dtype}, so x must be too and {names.scales} must be None."
            )
    elif (
        not (format.has_global_scale or has_zeros)
        and getattr(given, "dtype", None) == torch.float32
        and (global_strides := _global_strides(given, values, parts))
    ):
        global_name = names.scales  # scales of whole rows cost nothing as global ones
    else:
        if matrix.swizzled:
            scales, block = _check_swizzled_scales(arguments, names.scales)
        elif parts == 2 and isinstance(given, Tensor) and given.dim() == 4:
            scales, block = _check_scales_by_part(arguments, names.scales, values, format)
            gap = -(n // 2) % block[0]
        else:
            scales, block = check_scales(arguments, names.scales, values, format)
        zeros = _check_zeros(arguments, names, values, format) if has_zeros else None
        scales, zeros = (each if dims == 3 or each is None else each[None] for each in (scales, zeros))
        assert scales is not None
        form = ScaleFormat(_SCALE_TYPES[scales.dtype], *block)
        matrix = replace(matrix, scales=form, dense_scales=form == MXFP4_SCALES and scales.stride(2) == 1)

    if arguments.tensors[names.globals] is not None:
        if not format.has_global_scale:
            raise arguments.error(f"{names.globals} is given, but only NVFP4, whose scales are {FP8}, has one.")
        given = arguments.tensor(names.globals, [torch.float32])
        if (global_strides := _global_strides(given, values, parts)) is None:
            shapes = [(*values.shape[:-2], *each) for each in ((), *[(parts,)] * (parts > 1), (n,))]
            raise arguments.error(
                f"{names.globals} has shape {tuple(given.shape)}, but must have shape {' or '.join(map(str, shapes))}."
            )

    bias_strides, bias_type = [0, 0], 0
    if arguments.tensors[names.bias] is not None:
        bias = arguments.tensor(names.bias, FLOATS)
        arguments.shape(names.bias, values.shape[:-1], f"(one for each row of {names.values})")
        bias_strides, bias_type = [0, *byte_strides(bias)][-2:], float_code(bias.dtype)

    values = (values if dims == 3 else values[None]).view(torch.uint8)
    strides = byte_strides(values)[:2]
    for table in (scales, zeros):
        strides += [0] * 3 if table is None else byte_strides(table)
    strides += [*(global_strides or [0] * 3), *bias_strides]
    fields: dict[str, Any] = names._asdict() | {"globals": global_name, "bias_type": bias_type, "up_rows_gap": gap}
    return Operand(matrix, values, scales, zeros, fields | dict(zip(_STRIDES, strides, strict=True)))
