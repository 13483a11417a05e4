"""DeepGEMM's names: naming a call that has several, and what to say of one that is absent."""

import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

_Call = TypeVar("_Call", bound=Callable[..., Any])

# Patterns of names, and what takes their place. The first that fits is used.
_ABSENT = {
    r"(m_grouped_)?fp4_gemm_.*": "The call with fp8_fp4 in its name takes two FP4 operands.",
    r"k_grouped_.*": "K-grouped operands are FP8 or bf16: see k_grouped_fp8_gemm_tn_contiguous.",
    r"gemm_fp8_fp8_bf16_nt": "Its present name is fp8_gemm_nt.",
    r"m_grouped_gemm_fp8_fp8_bf16_nt_contiguous": "Its present name is m_grouped_fp8_gemm_nt_contiguous.",
    r"m_grouped_gemm_fp8_fp8_bf16_nt_masked": "Its present name is m_grouped_fp8_gemm_nt_masked.",
    r"get_col_major_tma_aligned_tensor": "Its present name is get_mn_major_tma_aligned_tensor.",
    r"wgrad_gemm_.*": "Its present name is fp8_gemm_nt, with c=d and recipe=(1, 1, 128).",
    r"cublaslt_.*|batched_sy(rk|mm)|bf16_mega_gate|get_bf16_mega_gate_config": "Use torch.matmul.",
    r".*sparse_mqa_logits.*|.*mqa_logits.*_legacy": "Use fp8_mqa_logits or fp8_paged_mqa_logits.",
    r"get_mqa_logits_metadata": "fp8_mqa_logits needs no schedule: leave schedule_meta out.",
    r"mega_mhc|tf32_hc_prenorm_gemm_dual": "Use tf32_hc_prenorm_gemm.",
    r".*mega_moe.*|mega|\w*SymmBuffer": "Use the m_grouped calls, with your engine's all-to-all between GPUs.",
    r"(use|get)_deterministic_algorithms": "Calls are always repeatable. SM12X_GEMM_BATCH_INVARIANT=1 also makes a "
    "row independent of its batch.",
    r"per_custom_dims_cast_to_fp8": "Use per_token_cast_to_fp8, per_channel_cast_to_fp8 or per_block_cast_to_fp8.",
    r"cast_back_from_fp[48]|unpack_ue8m0_from_int": "Use sm12x_gemm.reference.dequantise.",
    r"epilogue": "Apply the epilogue to d after the call.",
    r"shutdown|.*locali[tz].*": "Leave the call out: nothing here needs it.",
}


def named(name: str, call: _Call) -> _Call:
    """Gives a closure the public name that it is bound to, which help(), tracebacks and pickle go by."""
    call.__name__ = call.__qualname__ = name
    return call


def explain_absent(module: str) -> Callable[[str], NoReturn]:
    """A __getattr__ for the module of this name. Clients probe with hasattr, so it must raise AttributeError."""

    def refuse(name: str) -> NoReturn:
        advice = next((text for pattern, text in _ABSENT.items() if re.fullmatch(pattern, name)), None)
        reason = f": sm12x_gemm lacks this name of DeepGEMM's. {advice}" if advice else ""
        raise AttributeError(f"module {module!r} has no attribute {name!r}{reason}")

    return refuse
