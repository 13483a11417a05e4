"""Checks a weight's tensors, as a checkpoint holds them, and describes them to the kernels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.encoding import FLOATS, FP8
from ...base.formats import SCALE_TYPES, FloatType, ScaleFormat, float_code
from ...base.integers import ceil_div
from ...core.arguments import Arguments, byte_strides, map_strides
from ...core.launch import Mapped
from ...core.parameters import I32, I64, POINTER, Struct
from ...jit.driver import TensorMapShape
from ...weights.formats import FORMATS, VALUE_DTYPES, Block, Format, format_of_tensors
from ..gemm.problem import MAX_K, MAX_N
from .matrix import Matrix

_STRIDES = (
    *("expert_stride", "row_stride"),
    *("scale_expert_stride", "scale_row_stride", "scale_k_stride"),
    *("global_expert_stride", "global_part_stride", "global_row_stride"),
    *("bias_expert_stride", "bias_row_stride"),
)
# Weight in weight.cuh.
WEIGHT_FIELDS = Struct(
    values=POINTER,
    scales=POINTER,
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
    bias: str


@dataclass(frozen=True)
class Operand:
    """A checked weight."""

    matrix: Matrix
    values: Tensor  # a view as [experts, N, bytes]
    scales: Tensor | None  # a view with one for each block, as [experts, rows, columns]
    fields: dict[str, Any]

    @property
    def whole_scales(self) -> bool:
        if self.scales is None or not self.matrix.could_have_whole_scales:
            return False
        size, is_packed = self.matrix.block_scale_bytes, self.scales.dtype == torch.int32
        is_aligned = not any(offset % size for offset in (self.scales.data_ptr(), *byte_strides(self.scales)[:2]))
        return is_aligned and (is_packed or self.scales.stride(2) == 1)

    def tensor_map(self, box_rows: int, stage_k: int, rows: slice = slice(None)) -> Mapped:
        """For the tile kernel, over some of the rows."""
        view, box_bytes = self.values[:, rows], min(128, stage_k * self.matrix.bits // 8)
        (experts, count, row_bytes), (expert_stride, row_stride, _) = view.shape, byte_strides(view)
        strides, box = map_strides(row_stride, expert_stride), (box_bytes, box_rows, 1)
        shape = TensorMapShape(1, (row_bytes, count, experts), strides, box, box_bytes)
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
        if others:
            needs += (
                f", {', '.join(f'{rows} x {depth}' for rows, depth in others)}, for each row, or for the whole weight"
            )
        raise arguments.error(f"{name} has shape {tuple(scales.shape)}, but a {n} x {k} weight needs {needs}.")
    if scales.dtype == FP8:
        arguments.rows_contiguous(name)
        if any(offset % 2 for offset in (scales.data_ptr(), *byte_strides(scales)[:-1])):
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
    arguments.rows_aligned(names.values)

    given, matrix = arguments.tensors[names.scales], Matrix(n, k, format.value_type, None, x_type)
    scales, global_name, global_strides, gap = None, names.globals, None, 0
    if not format.scale_dtypes:
        if given is not None or x_type != "bf16":
            raise arguments.error(
                f"{names.values} is torch.bfloat16, so x must be too and {names.scales} must be None."
            )
    elif (
        not format.has_global_scale
        and getattr(given, "dtype", None) == torch.float32
        and (global_strides := _global_strides(given, values, parts))
    ):
        global_name = names.scales  # scales of whole rows cost nothing as global ones
    else:
        if parts == 2 and isinstance(given, Tensor) and given.dim() == 4:
            scales, block = _check_scales_by_part(arguments, names.scales, values, format)
            gap = -(n // 2) % block[0]
        else:
            scales, block = check_scales(arguments, names.scales, values, format)
        scales = scales if dims == 3 else scales[None]
        matrix = replace(matrix, scales=ScaleFormat(SCALE_TYPES.get(scales.dtype, "e4m3"), *block))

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
    strides = [*byte_strides(values)[:2], *([0] * 3 if scales is None else byte_strides(scales))]
    strides += [*(global_strides or [0] * 3), *bias_strides]
    fields = {"values": names.values, "scales": names.scales, "globals": global_name, "bias": names.bias}
    return Operand(
        matrix, values, scales, fields | dict(zip(_STRIDES, strides, strict=True), bias_type=bias_type, up_rows_gap=gap)
    )
