"""The tokens of a layer, as its kernels read them."""

from typing import Any

import torch
from torch import Tensor

from ...core.arguments import byte_strides, map_strides
from ...core.launch import Mapped
from ...core.parameters import I32, I64, POINTER, TENSOR_MAP, Struct
from ...jit.driver import TensorMapShape
from ..quantise.rows import QuantisedRows, TokenForm
from .matrix import Matrix
from .tile import MatmulTilePlan


def with_aligned_rows(x: Tensor) -> Tensor:
    """16-bit [rows, K] whose rows are aligned to 16 bytes: x itself, or else a copy."""
    has_good_strides = x.is_contiguous() or (x.stride(1) == 1 and x.stride(0) > 0 and x.stride(0) % 8 == 0)
    if has_good_strides and x.storage_offset() % 8 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


# Tokens in tokens/plain.cuh and in tokens/gathered.cuh.
_SCALE_FIELDS = Struct(scales=POINTER, fine_scales=POINTER)
PLAIN_FIELDS = Struct(map=TENSOR_MAP, box_rows=I32, scales=_SCALE_FIELDS)
GATHERED_FIELDS = Struct(values=POINTER, stride=I64, rows=POINTER, scales=_SCALE_FIELDS)

Source = tuple[str, Tensor] | QuantisedRows  # 16-bit rows by their name, or quantised ones


def _parts(source: Source) -> tuple[str, Tensor, dict[str, str | None]]:
    if isinstance(source, QuantisedRows):
        return *source.values, {"scales": source.scales[0], "fine_scales": source.fine_scales[0]}
    return *source, {"scales": None, "fine_scales": None}


def plain_tokens(plan: MatmulTilePlan, source: Source, box_rows: int) -> dict[str, Any]:
    name, values, scales = _parts(source)
    width, sizes = (
        min(128, plan.stage_k * plan.token_bits // 8),
        (values.shape[1] * values.element_size(), len(values), 1),
    )
    shape = TensorMapShape(1, sizes, map_strides(byte_strides(values)[0], 0), (width, box_rows, 1), width)
    return {"map": Mapped(name, shape), "box_rows": box_rows, "scales": scales}


def gathered_tokens(source: Source, rows: str) -> dict[str, Any]:
    name, values, scales = _parts(source)
    return {"values": name, "stride": byte_strides(values)[0], "rows": rows, "scales": scales}


def token_form(matrix: Matrix, whole_rows: bool = True) -> TokenForm:
    """How tokens are quantised for this weight. They get a scale for each row where the weight's format has such.

    Without `whole_rows`, they come from a kernel that sees only 128 columns at a time.
    """
    is_fp4 = matrix.format.token_type == "e2m1"
    by_row = whole_rows and (is_fp4 or not matrix.scales)
    return TokenForm("e2m1" if is_fp4 else "e4m3", by_row, evens_first=matrix.bits == 4 and not is_fp4)
