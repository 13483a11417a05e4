"""Checks the arguments of `linear` and turns them into launches, of the GEMM's kernels or of its own."""

from dataclasses import replace

import torch
from torch import Tensor

from ...base.encoding import FLOATS, FP8, LAYER_FLOOR
from ...base.environment import environment
from ...base.formats import (
    FEW_TOKENS,
    FLOAT32_ROWS,
    FLOAT_TYPES,
    NVFP4_SCALES,
    SCALE_TYPES,
    Quantising,
    ScaleFormat,
)
from ...base.integers import align, ceil_div
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.operation import operation
from ..gemm.checks import MAX_SCALE_STRIDE
from ..gemm.operands import Operands, gemm_launch
from ..gemm.problem import GemmProblem
from ..matmul.nvfp4 import check_takes_nvfp4_tokens, nvfp4_product
from ..matmul.operand import Operand, WeightNames, check_scales, check_weight
from ..matmul.tokens import with_aligned_rows
from ..quantise.calls import quantise_launches
from ..quantise.nvfp4 import Nvfp4Rows, quantise_to_nvfp4
from .plan import LinearStreamPlan
from .problem import LinearProblem

NAMES = WeightNames("weight", "weight_scales", "global_scale", "bias")
PREFETCH_US = 0.7  # about the gap between two kernels, in which memory would otherwise idle. More delays the loads


def _has_aligned_rows(tensor: Tensor) -> bool:
    return not (tensor.data_ptr() % 16 or byte_strides(tensor)[0] % 16)


def _by_gemm(arguments: Arguments, weight: Operand, x: Tensor, out: Tensor) -> list[Launch]:
    """For bf16 weights, and for tokens that are quantised to FP8."""
    (m, k), n, kind = x.shape, weight.matrix.n, weight.matrix.type
    bias, values = arguments.tensors["bias"], arguments.tensors["weight"]
    if bias is not None:
        arguments.contiguous("bias")
    b, c = ("weight", weight.values), ("bias", None if bias is None else bias.expand(1, m, n))
    operands = Operands(("x", x[None]), b, ("out", out[None]), c)
    problem = GemmProblem(
        m,
        n,
        k,
        None,
        None,
        kind,
        FLOAT_TYPES[out.dtype],
        accumulate=bias is not None,
        aligned=_has_aligned_rows(out) and n * out.element_size() % 16 == 0,
        invariant=environment().batch_invariant,
    )
    if kind == "bf16":
        return [gemm_launch(arguments, problem, operands)]

    scales, block = check_scales(arguments, "weight_scales", values, weight.matrix.format)
    arguments.limit("a stride of weight_scales in bytes", max(byte_strides(scales)), MAX_SCALE_STRIDE)
    problem = replace(problem, sfa=FLOAT32_ROWS, sfb=ScaleFormat(SCALE_TYPES[scales.dtype], *block))
    operands = operands._replace(sfb=("weight_scales", scales[None]))
    a = arguments.scratch("values", (m, k), FP8)
    # A K block's scales lie side by side. In rows, each would take a turn of the pipe that also feeds the MMAs.
    sfa = arguments.scratch("scales", (ceil_div(k, 128), align(m, 8)), torch.float32)[:, :m].T
    operands = operands._replace(a=("values", a[None]), sfa=("scales", sfa[None]))
    return [*quantise_launches(arguments, x, sfa, floor=LAYER_FLOOR), gemm_launch(arguments, problem, operands)]


def _by_widening(arguments: Arguments, weight: Operand, x: Tensor, out: Tensor, only_few: bool = False) -> Launch:
    m, matrix = len(x), weight.matrix
    invariant, aligned = (
        environment().batch_invariant,
        _has_aligned_rows(out) and matrix.n * out.element_size() % 16 == 0,
    )
    problem = LinearProblem(m, matrix, FLOAT_TYPES[out.dtype], aligned, weight.whole_scales, invariant, only_few)
    plan = choose(problem, arguments)
    fields = {"weight": weight.fields, "x": "x", "out": "out", "m": m}
    fields |= {"x_stride": byte_strides(x)[0], "out_stride": byte_strides(out)[0]}
    if isinstance(plan, LinearStreamPlan):
        affordable = align(round(arguments.gpu.read_gb_s * 1e3 * PREFETCH_US / matrix.n), 128)
        return Launch(
            plan, ceil_div(matrix.n, plan.block_n), fields | {"prefetch_bytes": min(affordable, matrix.row_bytes)}
        )
    batches, weights = ceil_div(m, plan.block_m), weight.tensor_map(plan.block_n // 2, plan.stage_k)
    fields |= {"first_half": weights, "second_half": weights, "batch_rows": align(ceil_div(m, batches), 8)}
    tiles = batches * ceil_div(matrix.n, plan.block_n)
    return Launch(plan, min(tiles, arguments.sms * plan.blocks_per_sm), fields)


@operation("linear", inputs=("x", *NAMES), outputs=("out",), first_input=with_aligned_rows)
def linear(arguments: Arguments, format: str, quantize_input: Quantising) -> list[Launch]:
    x, out = arguments.tensor("x", [torch.bfloat16, torch.float16], 2), arguments.tensor("out", FLOATS, 2)
    weight = check_weight(arguments, NAMES, format, 2, FLOAT_TYPES[x.dtype])
    matrix = weight.matrix
    can_quantise = matrix.type != "bf16" and matrix.scales != NVFP4_SCALES
    if matrix.scales and matrix.scales.depth == 64:
        if quantize_input is True:
            raise arguments.error("quantize_input is True, but must not be with blocks of 64 x 64.")
        quantize_input = False
    if quantize_input is None and can_quantise:
        quantize_input = "prefill"
    if quantize_input and matrix.type == "bf16":
        raise arguments.error(f"quantize_input is {quantize_input!r}, but must be False or None with bf16 weights.")
    if quantize_input == "prefill" and not can_quantise:
        raise arguments.error("quantize_input is 'prefill', but must be True, False or None with NVFP4 weights.")
    if to_nvfp4 := quantize_input and matrix.scales == NVFP4_SCALES:
        check_takes_nvfp4_tokens(arguments, NAMES, weight)
    quantises = can_quantise and quantize_input is not False
    arguments.rows_aligned("x")
    arguments.writable("out")
    arguments.check_device()
    if not out.numel():
        return []
    if not matrix.k:  # the GEMM's kernel then writes the bias or zeros, whatever the weight's format
        return _by_gemm(arguments, replace(weight, matrix=replace(matrix, type="bf16")), x, out)
    if to_nvfp4:
        tokens = Nvfp4Rows.in_scratch(arguments, "quantised", *x.shape)
        return [
            quantise_to_nvfp4(arguments, x, tokens),
            nvfp4_product(arguments, tokens, NAMES, weight, ("out", out[None])),
        ]
    if quantize_input == "prefill" and not environment().batch_invariant:
        # Both ways are planned, so that a manifest, and a warm-up, covers every number of tokens.
        few = _by_widening(arguments, weight, x[:FEW_TOKENS], out[:FEW_TOKENS], only_few=True)
        many = _by_gemm(arguments, weight, x, out)
        return [few] if len(x) <= FEW_TOKENS else many
    if quantises or matrix.type == "bf16":
        return _by_gemm(arguments, weight, x, out)
    return [_by_widening(arguments, weight, x, out)]
