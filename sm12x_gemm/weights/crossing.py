"""The crossing: from how many rows on `quantize_input="prefill"` quantises the tokens.

Tokens keep their 16 bits while reading the weight takes longer than multiplying, since that costs nothing and is ten
times as exact. The crossing changes results, so it follows the card's uncalibrated profile and nothing else.
"""

from typing import Literal

from ..base.formats import FEW_TOKENS
from ..base.gpus import Gpu
from .formats import Format

# The shares of the 16-bit rate that a kernel attains on few rows while it also widens the weight. Hopper's is measured.
# SM12x's tensor cores take longer over a widened value, which leaves more time to widen the next.
HOPPER_SHARE, SM12X_SHARE = 0.4, 0.6


def most_exact_rows(format: Format, scale_depth: int, gpu: Gpu) -> int | None:
    """The most rows that a weight or an expert meets in 16 bits. None if the card has no faster instruction.

    `scale_depth` is the number of elements along K that share a scale, or 128 if whole rows do.
    """
    # Hopper has an instruction for FP8 alone, whose sums can be scaled only every 128 elements.
    if not format.token_type or not (gpu.is_sm12x or (gpu.is_hopper and format.bits == 8 and scale_depth == 128)):
        return None
    gpu, share = gpu.uncalibrated, HOPPER_SHARE if gpu.is_hopper else SM12X_SHARE
    rows = share * gpu.bf16_tflops * 1e3 * format.bits / 8 / (2 * gpu.read_gb_s)
    return max(FEW_TOKENS, round(rows / 8) * 8)


def quantize_input_for(declares_tokens: bool) -> Literal[False, "prefill"]:
    """What the plugins pass. W8A8, W4A8 and W4A4 declare quantised tokens, and weight-only checkpoints do not."""
    return "prefill" if declares_tokens else False


def why_linear_cannot_quantise(format: Format, scale_depth: int, k: int, swizzled: bool = False) -> str | None:
    """`linear` sends quantised tokens through the GEMM's kernels, which take fewer weights than its own."""
    if not format.token_type:
        return f"{format.name} weights take only 16-bit tokens"
    if swizzled:
        return "swizzled scales take only 16-bit tokens"
    if scale_depth == 64:
        return "blocks of 64 x 64 take only 16-bit tokens"
    return (
        f"the weight has a K of {k}, and NVFP4 tokens need a multiple of 64"
        if format.token_type == "e2m1" and k % 64
        else None
    )
