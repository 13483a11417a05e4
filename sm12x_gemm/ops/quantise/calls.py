"""The quantisers. The per-token FP8 one is a kernel, and those for weights are torch operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import reference
from ...base.encoding import DEEP_GEMM_FLOOR, FP8, mn_major
from ...base.formats import FLOAT_TYPES
from ...base.integers import align, ceil_div
from ...base.scalars import at_most
from ...core import gradients, runtime
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.operation import operation
from ...reference import quantise as in_plain_torch
from .plan import QuantisePlan
from .problem import MAX_K, MAX_SCALES, QuantiseProblem


def quantise_launches(
    arguments: Arguments,
    x: Tensor,
    scales: Tensor,
    depth: int = 128,
    ue8m0: bool = False,
    floor: float = DEEP_GEMM_FLOOR,
    names: tuple[str, str, str] = ("x", "values", "scales"),
) -> list[Launch]:
    """`names` are those of x, of the values and of the scales, which may be arguments or scratch."""
    (rows, k), packed = x.shape, scales.dtype == torch.int32
    blocks = scales.shape[1] * (4 if packed else 1)
    arguments.limit("K (the columns of x)", k, MAX_K)
    arguments.limit("the number of scales that x needs", rows * blocks, MAX_SCALES)
    if not x.numel():
        return []
    stride = byte_strides(x)[0]
    aligned = not (x.data_ptr() % 16 or stride % 16 or k % 8)
    problem = QuantiseProblem(FLOAT_TYPES[x.dtype], depth, ue8m0, packed, aligned)
    plan: QuantisePlan = choose(problem, arguments)
    grid = ceil_div(rows * blocks * (depth // 8), plan.threads)
    fields = {
        **dict(zip(("x", "values", "scales"), names, strict=True)),
        "x_stride": stride,
        "scale_row": byte_strides(scales)[0],
        "scale_column": byte_strides(scales)[1],
        "rows": rows,
        "k": k,
        "blocks": blocks,
        "floor": floor,
    }
    return [Launch(plan, grid, fields)]


@operation("quantise", inputs=("x",), outputs=("values", "scales"))
def _quantise(arguments: Arguments, depth: int, ue8m0: bool) -> list[Launch]:
    return quantise_launches(arguments, arguments.tensors["x"], arguments.tensors["scales"], depth, ue8m0)


def _in_torch(cast: Callable[..., tuple[Tensor, Tensor]], x: Any, *options: Any) -> tuple[Tensor, Tensor]:
    """Left to itself, autograd would give a gradient that takes no account of the rounding."""
    sources = gradients.sources_among([x]) if isinstance(x, Tensor) else []
    values, scales = cast(x.detach() if sources else x, *options)
    call = cast.__name__
    return gradients.without_gradient(call, values, sources), gradients.without_gradient(call, scales, sources)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantises each row of x to FP8, with the scale max(amax, 1e-4) / 448 for each `gran_k` elements.

    Args:
        x: bfloat16, float16 or float32 [M, K] or [G, M, K], on any device. On a GPU this is one kernel.
        use_ue8m0: Rounds the scales up to powers of two.
        gran_k: 32 or 128.
        use_packed_ue8m0: Packs those powers of two, four to an int32.

    Returns:
        The values, float8_e4m3fn in the shape of x, and the scales: float32 and row-major, or packed and MN-major.

    Raises:
        TypeError, ValueError: x has the wrong type or shape, or the options do not go together.
    """
    reference.check_cast("per_token_cast_to_fp8", x, use_ue8m0, gran_k, use_packed_ue8m0)
    if not x.is_cuda and x.device not in runtime.runtimes:
        return _in_torch(reference.per_token_cast_to_fp8, x, use_ue8m0, gran_k, use_packed_ue8m0)
    # The launch checks its limits too, but only after the results, and perhaps a copy of x, have been allocated.
    at_most("per_token_cast_to_fp8", "K (the columns of x)", x.shape[-1], MAX_K)
    scale_count = x.shape[:-1].numel() * ceil_div(x.shape[-1], int(gran_k))
    at_most("per_token_cast_to_fp8", "the number of scales that x needs", scale_count, MAX_SCALES)
    if x.dim() == 3:
        values, scales = per_token_cast_to_fp8(x.flatten(0, 1), use_ue8m0, gran_k, use_packed_ue8m0)
        scales = scales.unflatten(0, x.shape[:2])
        return values.view(x.shape), mn_major(scales) if use_packed_ue8m0 else scales
    (rows, k), depth = x.shape, int(gran_k)
    values = x.new_empty((rows, k), dtype=FP8)
    if use_packed_ue8m0:
        scales = x.new_empty_strided((rows, ceil_div(k, 4 * depth)), (1, align(rows, 4)), dtype=torch.int32)
    else:
        scales = x.new_empty((rows, ceil_div(k, depth)), dtype=torch.float32)
    source = x if x.stride(1) == 1 else x.contiguous()
    _quantise("per_token_cast_to_fp8", [source], [values, scales], (depth, bool(use_ue8m0)))
    return values, scales


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    return _in_torch(reference.per_block_cast_to_fp8, x, use_ue8m0, gran_k)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    return _in_torch(reference.per_channel_cast_to_fp8, x, use_ue8m0, gran_k)


def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    return _in_torch(reference.per_token_cast_to_fp4, x, use_ue8m0, gran_k, use_packed_ue8m0)


per_block_cast_to_fp8.__doc__ = reference.per_block_cast_to_fp8.__doc__
per_channel_cast_to_fp8.__doc__ = reference.per_channel_cast_to_fp8.__doc__
per_token_cast_to_fp4.__doc__ = reference.per_token_cast_to_fp4.__doc__


def cast_to_nvfp4(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantises a weight to NVFP4, as `linear` and `moe` take it: a weight is its value x its scale x the global scale.

    Args:
        x: bfloat16, float16 or float32 [N, K], or [E, N, K] for stacked experts, on any device. K is a multiple of 16;
            `linear` and `moe` need one of 32.

    Returns:
        The values, uint8 [..., N, K / 2] with the even element in the low nibble. The scales, float8_e4m3fn
        [..., N, K / 16], which are NaN for a block that holds infinity or NaN. The global scale, float32 [] or [E],
        which is each matrix's largest finite magnitude / (6 * 448).

    Raises:
        TypeError, ValueError: x has the wrong type or shape.
    """
    sources = gradients.sources_among([x]) if isinstance(x, Tensor) else []
    values, *scales = in_plain_torch.cast_to_nvfp4(x.detach() if sources else x)
    block_scales, global_scale = (gradients.without_gradient("cast_to_nvfp4", each, sources) for each in scales)
    return values, block_scales, global_scale
