"""Checks the arguments of `linear`, and picks its route: tokens in 16 bits, or a GEMM's kernels."""

import torch
from torch import Tensor

from ...base.encoding import FLOATS
from ...base.environment import environment
from ...base.formats import FLOAT_TYPES, Quantising
from ...base.integers import align, ceil_div
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, announce, choose
from ...core.operation import operation
from ...weights.crossing import most_exact_rows, why_linear_cannot_quantise
from ..gemm.operands import has_aligned_rows
from ..matmul.operand import Operand, check_weight
from ..matmul.tokens import plain_tokens, with_aligned_rows
from . import by_gemm, costs
from .by_gemm import NAMES
from .plan import LinearStreamPlan, LinearTilePlan
from .problem import LinearProblem

PREFETCH_US = 0.7  # about the gap between two kernels, in which memory would otherwise idle. More delays the loads


def _streamed(arguments: Arguments, plan: LinearStreamPlan, weight: Operand, x: Tensor, out: Tensor) -> Launch:
    matrix = weight.matrix
    affordable = align(round(arguments.gpu.read_gb_s * 1e3 * PREFETCH_US / matrix.n), 128)
    fields = {"weight": weight.fields, "x": "x", "out": "out", "m": len(x)}
    fields |= {"x_stride": byte_strides(x)[0], "out_stride": byte_strides(out)[0]}
    fields["prefetch_bytes"] = 0 if matrix.is_ragged else min(affordable, matrix.row_bytes)
    return Launch(plan, ceil_div(matrix.n, plan.block_n), fields)


def _tiled(
    arguments: Arguments, plan: LinearTilePlan, problem: LinearProblem, weight: Operand, x: Tensor, out: Tensor
) -> list[Launch]:
    (batches, batch_rows), cut = plan.batches(len(x)), costs.best_cut(plan, problem, arguments.gpu)
    arguments.scratch("parts", (cut.parts, batch_rows, plan.block_n), torch.float32)
    cuts = {"parts": "parts" if cut.parts else None, "m": len(x), "batch_rows": batch_rows, "batches": batches}
    shared = {
        "weight": weight.fields,
        "results": {"out": "out", "stride": byte_strides(out)[0], "limit": 0.0},
        "cuts": cuts | {"whole_tiles": cut.whole_tiles, "splits": cut.splits},
    }
    jobs = cut.whole_tiles + cut.parts
    grid = jobs if plan.warps_k > 1 else min(jobs, arguments.sms * plan.blocks_per_sm)
    fields = {
        "first_half": weight.tensor_map(plan.block_n, plan.stage_k),
        "second_half": None,
        "tokens": plain_tokens(plan, ("x", x), min(batch_rows, len(x))),
        "jobs": jobs,
        "read_once": batches == 1,
    }
    finish = [Launch(plan.finish, cut.cut_tiles * batch_rows // 8, shared)] if cut.parts else []
    return [Launch(plan, grid, shared | fields), *finish]


def _quantises_beyond(arguments: Arguments, weight: Operand, wish: Quantising) -> int | None:
    """The number of rows beyond which the tokens are quantised, or None if they never are."""
    matrix, format = weight.matrix, weight.matrix.format
    obstacle = why_linear_cannot_quantise(format, matrix.scale_depth, matrix.k, matrix.swizzled)
    if wish == "prefill" or (wish is None and format.token_type == "e4m3"):
        most = None if obstacle else most_exact_rows(format, matrix.scale_depth, arguments.gpu)
        return 0 if most and environment().batch_invariant else most
    if wish and obstacle:
        raise arguments.error(f"quantize_input is True, but must not be, as {obstacle}.")
    return 0 if wish else None


@operation("linear", inputs=("x", *NAMES), outputs=("out",), first_input=with_aligned_rows)
def linear(arguments: Arguments, format: str, quantize_input: Quantising) -> list[Launch]:
    x, out = arguments.tensor("x", [torch.bfloat16, torch.float16], 2), arguments.tensor("out", FLOATS, 2)
    weight = check_weight(arguments, NAMES, format, 2, FLOAT_TYPES[x.dtype])
    arguments.rows_aligned("x")
    arguments.writable("out")
    arguments.check_device()
    most_exact = _quantises_beyond(arguments, weight, quantize_input)
    if not out.numel():
        return []
    if weight.matrix.type == "bf16" or not weight.matrix.k:
        return [by_gemm.unquantised(arguments, weight, x, out)]

    problem = LinearProblem(
        m=len(x),
        matrix=weight.matrix,
        out_type=FLOAT_TYPES[out.dtype],
        aligned=has_aligned_rows(out[None]),
        whole_scales=weight.whole_scales,
        invariant=environment().batch_invariant,
        only_few=most_exact is not None,
    )
    if most_exact is not None:
        route = by_gemm.QuantisedRoute(arguments, weight, x, out)
        # Both routes are announced, so that a manifest, and a warm-up, covers every number of tokens.
        for each in (problem, *route.problems) if most_exact else ():
            announce(each, arguments)
        if len(x) > most_exact:
            return route.launches()
    plan = choose(problem, arguments)
    if isinstance(plan, LinearStreamPlan):
        return [_streamed(arguments, plan, weight, x, out)]
    return _tiled(arguments, plan, problem, weight, x, out)
