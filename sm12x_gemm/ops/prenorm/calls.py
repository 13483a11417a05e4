"""tf32_hc_prenorm_gemm: its checks and its launch."""

import torch
from torch import Tensor

from ...base.integers import ceil_div
from ...core.arguments import Arguments, byte_strides
from ...core.launch import Launch, choose
from ...core.operation import operation
from .plan import PrenormPlan
from .problem import MAX_K, MAX_M, MAX_N, MAX_SPLITS, PrenormProblem


@operation("prenorm", inputs=("a", "b"), outputs=("d", "sqr_sum"))
def _prenorm(arguments: Arguments, splits: int, sliced: bool) -> list[Launch]:
    a, b = arguments.tensor("a", [torch.bfloat16], 2), arguments.tensor("b", [torch.float32], 2)
    d, squares = arguments.tensor("d", [torch.float32]), arguments.tensor("sqr_sum", [torch.float32])
    (m, k), n = a.shape, len(b)
    if not isinstance(splits, int) or not 1 <= splits <= MAX_SPLITS:
        raise arguments.error(f"num_splits is {splits!r}, but must be None or an int from 1 to {MAX_SPLITS}.")
    if k % 32:
        raise arguments.error(f"a has shape {tuple(a.shape)}, but K must be a multiple of 32.")
    if not 1 <= n <= MAX_N:
        raise arguments.error(f"b has shape {tuple(b.shape)}, but must have 1 to {MAX_N} rows.")
    arguments.limit("M (the rows of a)", m, MAX_M)
    arguments.limit("K (the columns of a)", k, MAX_K)
    arguments.shape("b", (n, k), "(rows as long as a's)")
    slices, reason = ((splits,), f"with num_splits={splits}") if sliced else ((), "without num_splits")
    arguments.shape("d", (*slices, m, n), reason)
    arguments.shape("sqr_sum", (*slices, m), reason)
    for name in ("a", "b"):
        arguments.rows_aligned(name)
    for name in ("d", "sqr_sum"):
        arguments.writable(name)
    arguments.check_device()
    if not m:
        return []

    plan: PrenormPlan = choose(PrenormProblem(m, n, k, splits), arguments)
    clusters, sms = ceil_div(m, plan.block_m) * splits, arguments.sms
    if arguments.is_capped:
        clusters = min(clusters, max(1, sms // plan.split))
    fields = {
        "a": "a",
        "b": "b",
        "d": "d",
        "squares": "sqr_sum",
        "a_stride": byte_strides(a)[0],
        "b_stride": byte_strides(b)[0],
        "d_slice": d.stride(0) * sliced,
        "d_row": d.stride(-2),
        "squares_slice": squares.stride(0) * sliced,
        "m": m,
        "slices": splits,
    }
    return [Launch(plan, clusters * plan.split, fields)]


def tf32_hc_prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor, num_splits: int | None = None) -> None:
    """Writes d = a @ b.T in TF32, and each row's sum of squares, in one pass over a.

    Args:
        a: bfloat16 [M, K], where K is a multiple of 32.
        b: float32 [N, K], with 1 to 128 rows.
        d: The product, float32 [M, N].
        sqr_sum: The sums of squares, float32 [M].
        num_splits: If given, both outputs have this many slices in front. Each covers a part of K, and the caller
            adds them up.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or an output overlaps one.
    """
    sliced = num_splits is not None
    _prenorm("tf32_hc_prenorm_gemm", [a, b], [d, sqr_sum], (sliced,), (1 if num_splits is None else num_splits,))
