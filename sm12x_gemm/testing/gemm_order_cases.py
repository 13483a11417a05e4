"""Cases of the GEMMs whose operands or output are in another order than rows of K and rows of N."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base import encoding
from ..base.formats import ScaleFormat
from ..base.integers import align, ceil_div
from ..ops.gemm.axes import EXPRESSIONS, SUM_OF_PRODUCTS, Axes
from .cases import Case, Device, Samples, Sizes, int32
from .checker import Core, Guarded
from .gemm_cases import GemmCase, dense
from .inputs import BF16, FORMATS, FP4_TOKEN_FORMATS, FP8_BLOCKS, Formats, Random

FLOAT32_COLUMNS = FORMATS["float32-rows"]


@dataclass
class _OrderCase(GemmCase):
    def check_quickly(self, core: Core | None = None) -> None:
        """GemmCase's sampling of rows knows only the usual order."""
        Case.check_quickly(self, core)


def mn_major(operand: Any) -> Any:
    """The same operand, [..., M or N, K], with M or N contiguous. FP4 values then share bytes along that dimension."""
    if isinstance(operand, tuple):
        return mn_major(operand[0]), *operand[1:]
    if operand.dtype == encoding.FP4:
        return encoding.encode_fp4(encoding.decode_values(operand).mT).contiguous().mT
    return operand.mT.contiguous().mT


def _permuted(operand: Any, dims: Sequence[int]) -> Any:
    if isinstance(operand, Tensor):
        return operand.permute(*dims)
    return *(part.permute(*dims) for part in operand[:2]), *operand[2:]


def in_order(case: GemmCase, order: str) -> GemmCase:
    """A dense or contiguous case under the name that has `order` for nt, on contiguous operands."""

    def transposed(operand: Any) -> Any:
        dims = (operand if isinstance(operand, Tensor) else operand[0]).dim()
        return _permuted(mn_major(operand), (1, 0) if dims == 2 else (0, 2, 1))

    a, b = transposed(case.a) if order[0] == "t" else case.a, transposed(case.b) if order[1] == "n" else case.b
    return _OrderCase(case.call.replace("_nt", f"_{order}"), a, b, case.output, case.after, case.options)


def ordered(
    order: str, m: int, n: int, k: int, device: Device, formats: Formats = FP8_BLOCKS, **options: Any
) -> GemmCase:
    return in_order(dense(m, n, k, device, formats, **options), order)


def expression(
    expr: str,
    groups: int,
    m: int,
    n: int,
    k: int,
    device: Device,
    formats: Formats = FP8_BLOCKS,
    *,
    dtype: torch.dtype = torch.bfloat16,
    accumulate: bool = False,
    seed: int = 0,
) -> GemmCase:
    """Either einsum call. In "bmk,bnk->mn", `groups` is b. Both scales have one depth."""
    random, axes = Random(device, seed), Axes.parse("gmk,gnk->mn" if expr == SUM_OF_PRODUCTS else EXPRESSIONS[expr])

    def laid_out(operand: Any, drawn: str, wanted: str) -> Any:
        return _permuted(operand if wanted[-1] == "k" else mn_major(operand), [drawn.index(axis) for axis in wanted])

    a = laid_out(random.operand((groups, m, k), formats.sfa, formats.a_type), "gmk", axes.a)
    b = laid_out(random.operand((groups, n, k), formats.sfb, formats.b_type), "gnk", axes.b)
    shape = [{"g": groups, "m": m, "n": n}[axis] for axis in axes.d]
    options: dict[str, Any] = {"c": random.normal(shape, dtype) * 8} if accumulate else {}
    if formats.sfb and formats.recipe:
        options["recipe"] = (1, formats.sfb.rows, formats.sfb.depth)
    call = "einsum" if formats == BF16 else "fp8_einsum"
    return _OrderCase(call, a, b, Guarded(shape, dtype, device), options=options, before=(expr,))


def k_grouped(
    order: str,
    ks: Sequence[int],
    m: int,
    n: int,
    device: Device,
    formats: Formats = FLOAT32_COLUMNS,
    *,
    dtype: torch.dtype = torch.float32,
    accumulate: bool = True,
    seed: int = 0,
) -> GemmCase:
    """`order` is tn, or for FP8 also nt. Both scales have one depth, and one for each row."""
    random = Random(device, seed)

    def operand(mn: int, form: ScaleFormat | None) -> Any:
        if form is None:
            return random.values((sum(ks), mn), "bf16")
        scales = torch.cat([random.scales((mn, k), form) for k in ks], dim=1)
        is_k_first = order == "tn" or form.type == "packed"
        values = random.values((sum(ks), mn) if order == "tn" else (sum(ks) * mn,))
        return values, scales.T.contiguous() if is_k_first else scales

    options: dict[str, Any] = {"c": random.normal((len(ks), m, n), dtype) * 8} if accumulate else {}
    if formats.sfb:
        options["recipe"] = (1, 1, formats.sfb.depth)
    call = f"k_grouped_{'bf16' if formats == BF16 else 'fp8'}_gemm_{order}_contiguous"
    output, after = Guarded((len(ks), m, n), dtype, device), (list(ks), int32(ks, device))
    return _OrderCase(call, operand(m, formats.sfa), operand(n, formats.sfb), output, after, options)


def skipping_heads(
    splits: tuple[int, int, int], m: int, heads: int, k: int, device: Device, *, dtype: torch.dtype = torch.bfloat16
) -> GemmCase:
    case = dense(m, heads * (splits[0] + splits[2]), k, device)
    return _OrderCase(
        "fp8_gemm_nt_skip_head_mid", case.a, case.b, Guarded((m, heads * sum(splits)), dtype, device), (splits,)
    )


def samples(sizes: Sizes) -> Samples:
    n, k, rows = sizes.n, sizes.k, align(sizes.many_rows, 2)
    ks = [align(k, 128), 0, 128]
    return {
        "transposed operands, FP4 and FP8": partial(ordered, "tn", rows, n, k, formats=FP4_TOKEN_FORMATS["mxfp4-fp8"]),
        "groups along K": partial(k_grouped, "nt", ks, rows, n, formats=FORMATS["packed"]),
        "sum of products": partial(expression, SUM_OF_PRODUCTS, ceil_div(k, 64), 72, 136, 136, formats=BF16),
        "a gap in each head": partial(skipping_heads, (128, 64, 128), rows, ceil_div(n, 256), k),
    }
