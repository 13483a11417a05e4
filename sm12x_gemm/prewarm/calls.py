"""The problems that `linear` and `moe` make of a weight with contiguous tensors, worked out without any."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..base.blocks import EXPERT_BLOCKS, block_scales
from ..base.formats import FLOAT32_BLOCKS, FLOAT32_ROWS, NVFP4_SCALES, FloatType, Quantising, ScaleFormat
from ..base.integers import ceil_div
from ..core.problem import Problem
from ..ops.gemm.problem import GemmProblem
from ..ops.linear.launch import quantising_problems
from ..ops.linear.problem import LinearProblem, Matrix
from ..ops.linear.weight import could_have_whole_scales
from ..ops.moe.problem import Activation, MoeProblem
from ..ops.quantise.problem import QuantiseProblem
from .quantisation import Stored


def _as_inferred(n: int, k: int, scales: ScaleFormat) -> ScaleFormat:
    """The calls tell the block from the scales' shape, which in a small weight may fit a larger block too."""
    shapes = (ceil_div(n, scales.rows), ceil_div(k, scales.depth)), (n, k)
    found = block_scales(torch.empty(shapes[0], device="meta"), torch.empty(shapes[1], device="meta"), EXPERT_BLOCKS)
    return ScaleFormat(scales.type, *found[1]) if found and scales != NVFP4_SCALES else scales


def _matrix(n: int, k: int, form: Stored, x_type: FloatType) -> Matrix:
    scales = form.scales and _as_inferred(n, k, form.scales)
    if scales and scales.type == "f32" and k <= scales.depth and (scales.rows == 1 or n <= scales.rows):
        scales = None  # they cover whole rows
    return Matrix(n, k, form.type, scales, x_type)


def linear_problems(
    n: int,
    k: int,
    form: Stored,
    x_type: FloatType = "bf16",
    *,
    out_type: FloatType | None = None,
    bias: bool = False,
    quantises: Quantising = True,
) -> list[Problem]:
    """`quantises` is as `linear`'s `quantize_input` for FP8 and MXFP4. Other formats keep their tokens as they are."""
    out_type = out_type or x_type
    aligned = n % (4 if out_type == "f32" else 8) == 0
    gemm = GemmProblem(1, n, k, None, None, form.type, out_type, accumulate=bias, aligned=aligned)
    if form.type == "bf16":
        return [gemm] if x_type == "bf16" else []
    matrix = _matrix(n, k, form, x_type)
    widening = LinearProblem(1, matrix, out_type, aligned, could_have_whole_scales(matrix))
    if not quantises or form.scales == NVFP4_SCALES:
        return [widening]
    scales = _as_inferred(n, k, form.scales or (FLOAT32_ROWS if form.by_row else FLOAT32_BLOCKS))
    few = [replace(widening, only_few=True)] if quantises == "prefill" else []
    return [*few, *quantising_problems(replace(gemm, sfa=FLOAT32_ROWS, sfb=scales), x_type)]


def moe_problems(
    experts: int, top_k: int, hidden: int, width: int, form: Stored, activation: Activation, x_type: FloatType
) -> list[Problem]:
    if form.type == "bf16" and x_type != "bf16":
        return []
    halves = ((_matrix(2 * width, hidden, form, x_type), activation), (_matrix(hidden, width, form, x_type), None))
    return [MoeProblem(1, experts, top_k, matrix, kind, could_have_whole_scales(matrix)) for matrix, kind in halves]


def in_every_scale_type(form: Stored) -> list[Stored]:
    """`form`, and the same blocks with each type of scale that checkpoints store them in."""
    if form.scales is None or form.scales.rows == 1:
        return [form]
    return [replace(form, scales=replace(form.scales, type=kind)) for kind in ("f32", "e8m0", "bf16")]


def implied_by_a_recording(problems: list[Problem]) -> Iterator[Problem]:
    """Release 808f157 ran `linear` as a quantiser and a GEMM at every size. Few rows now take another kernel."""
    quantisers = [each for each in problems if isinstance(each, QuantiseProblem)]
    x_types = {each.in_type for each in quantisers if each.depth == 128 and not each.ue8m0} - {"f32"}
    for gemm in (each for each in problems if isinstance(each, GemmProblem) and not each.quantises):
        if (gemm.grouping, gemm.sfa) == ("dense", FLOAT32_ROWS) and gemm.out_type in x_types:
            yield from quantising_problems(gemm, gemm.out_type)
