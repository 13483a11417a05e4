"""Seeded random cases of every call, and the check of their results against float64.

case = testing.dense(16, 2112, 7168, "cuda")
case.run()
worst = case.check()
"""

from .attention_cases import AttentionCase, attention, sparse_mla, unpaged_attention
from .block_cases import BlockCase, expert_block
from .cases import Case, Sizes, samples
from .checker import CORE_ERROR, Core, Guarded, Mismatch, check, core_for, same_bits
from .gemm_cases import GemmCase, contiguous, dense, einsum, masked
from .gemm_order_cases import expression, in_order, k_grouped, mn_major, ordered, skipping_heads
from .inputs import BF16, FORMATS, FP4_TOKEN_FORMATS, FP8_BLOCKS, Formats, Random
from .linear_cases import LinearCase, linear
from .logits_cases import LogitsCase, paged, ragged
from .mhc_cases import MhcCase, mhc
from .moe_cases import MoeCase, moe
from .prenorm_cases import PrenormCase, prenorm
from .topk_cases import TopkCase, topk
from .weights import WEIGHT_FORMATS

__all__ = [
    "BF16",
    "CORE_ERROR",
    "FORMATS",
    "FP4_TOKEN_FORMATS",
    "FP8_BLOCKS",
    "WEIGHT_FORMATS",
    "AttentionCase",
    "BlockCase",
    "Case",
    "Core",
    "Formats",
    "GemmCase",
    "Guarded",
    "LinearCase",
    "LogitsCase",
    "MhcCase",
    "Mismatch",
    "MoeCase",
    "PrenormCase",
    "Random",
    "Sizes",
    "TopkCase",
    "attention",
    "check",
    "contiguous",
    "core_for",
    "dense",
    "einsum",
    "expert_block",
    "expression",
    "in_order",
    "k_grouped",
    "linear",
    "masked",
    "mhc",
    "mn_major",
    "moe",
    "ordered",
    "paged",
    "prenorm",
    "ragged",
    "same_bits",
    "samples",
    "skipping_heads",
    "sparse_mla",
    "topk",
    "unpaged_attention",
]
