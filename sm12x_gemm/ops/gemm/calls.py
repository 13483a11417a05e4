"""The GEMM calls. `compiled_dims`, `disable_ue8m0_cast` and the `expected_m`s are hints: no result depends on them.

DeepGEMM gives most calls several names. Each name is a closure, which knows its operands' order and names itself in
errors.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

from torch import Tensor

from ...base.names import named
from ...base.settings import state
from ...core.arguments import refuse_unsupported
from .arguments import bf16_gemm, scaled_gemm
from .checks import is_whole_number
from .signatures import Bf16Contiguous, Bf16Dense, Bf16Masked, Contiguous, Dense, Masked, Operand, Recipe
from .variant import Variant

_NT, _NN = Variant("dense", "mk,nk->mn"), Variant("dense", "mk,kn->mn")
_TN, _TT = Variant("dense", "km,kn->mn"), Variant("dense", "km,nk->mn")
_MASKED, _SKIPPING_HEADS = Variant("masked", "gmk,gnk->gmn"), _NT._replace(skips_heads=True)
_GROUPED_NT, _GROUPED_NN = "mk,gnk->mn", "mk,gkn->mn"


def _expected_rows(call: str, expected_m: Any) -> Any:
    if not is_whole_number(expected_m):
        raise TypeError(f"{call}: expected_m is a {type(expected_m).__name__}, but must be an int.")
    return expected_m


def _contiguous_variants(order: str) -> dict[tuple[bool, bool], Variant]:
    """The variants by `use_psum_layout` and `ensure_zero_padding`. A call would take longer to build its own."""
    return {
        (psum, zeroes): Variant("psum" if psum else "indexed", order, zeroes_padding=zeroes)
        for psum, zeroes in product((False, True), repeat=2)
    }


def _dense(name: str, variant: Variant) -> Dense:
    def call(
        a: Operand,
        b: Operand,
        d: Tensor,
        c: Tensor | None = None,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
        alpha: None = None,
        epilogue: None = None,
    ) -> None:
        """Writes d = c + a @ b.T for quantised operands, summing in float32.

        Under the names that end in nn and tn, b and its scales come transposed. Under tn and tt, so do a and its own.

        Args:
            a: FP8 values [M, K], or FP4 values as int8 [M, K / 2], and their scales. K is a multiple of 16, or of 32 if
                an operand is FP4. Values in which M is contiguous are first transposed into scratch memory.
            b: The same for [N, K]. Either operand's scales are float32, bfloat16 or float8_e8m0fnu with one for each
                block, or int32 with four UE8M0 bytes of a row in each word. Both operands may be NVFP4, as
                cast_to_nvfp4 gives it, where K is a multiple of 64.
            d: The output, bfloat16, float16 or float32 [M, N].
            c: Added to the product. It has the shape and dtype of d, and may be d.
            recipe: (rows of a, rows of b, depth along K) that one scale covers. The default is (1, 128, 128).
            recipe_a, recipe_b: (rows, depth) for each operand, in place of `recipe`. MXFP4 weights are (1, 32).
            compiled_dims, disable_ue8m0_cast: DeepGEMM's hints, which have no effect.
            alpha, epilogue: Must be None.

        Raises:
            TypeError, ValueError: An argument has the wrong type, shape, alignment or device, or d overlaps one.
            NotImplementedError: alpha or epilogue is given.
        """
        if alpha is not None or epilogue is not None:
            refuse_unsupported(name, alpha=alpha, epilogue=epilogue)
        scaled_gemm(name, variant, a, b, c, d, recipe, recipe_a, recipe_b)

    return named(name, call)


def _masked(name: str) -> Masked:
    def call(
        a: Operand,
        b: Operand,
        d: Tensor,
        masked_m: Tensor,
        expected_m: int,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
        epilogue: None = None,
        *,
        enable_overlap: bool = False,
        max_block_n: None = None,
        signal: None = None,
    ) -> None:
        """Writes d[g] = a[g] @ b[g].T in the first masked_m[g] rows of each group. Later rows stay untouched.

        Args:
            a: FP8 or FP4 values [G, M, K] and their scales.
            b: FP8 or FP4 weights [G, N, K] and their scales.
            d: The output, bfloat16, float16 or float32 [G, M, N].
            masked_m: int32 [G], read on the device and clamped to 0..M.
            expected_m: The usual number of rows in a group. It only guides the choice of kernel.

        Scales, recipes, hints and errors are as in fp8_gemm_nt. The last four arguments must keep their defaults.
        """
        if epilogue is not None or enable_overlap is not False or max_block_n is not None or signal is not None:
            refuse_unsupported(
                name, epilogue=epilogue, enable_overlap=enable_overlap, max_block_n=max_block_n, signal=signal
            )
        scaled_gemm(
            name, _MASKED, a, b, None, d, recipe, recipe_a, recipe_b, masked_m, _expected_rows(name, expected_m)
        )

    return named(name, call)


def _contiguous(name: str, order: str, zeroes_padding: bool = True) -> Contiguous:
    variants = _contiguous_variants(order)

    def call(
        a: Operand,
        b: Operand,
        d: Tensor,
        grouped_layout: Tensor,
        recipe: Recipe = None,
        recipe_a: Recipe = None,
        recipe_b: Recipe = None,
        compiled_dims: str = "nk",
        disable_ue8m0_cast: bool = False,
        use_psum_layout: bool = False,
        ensure_zero_padding: bool = zeroes_padding,
        expected_m_for_psum_layout: int | None = None,
        epilogue: None = None,
    ) -> None:
        """Writes each row of a times its expert's weights, transposed. Under the nn names, b comes transposed.

        Args:
            a: FP8 or FP4 values [M, K] and their scales. Each expert's rows start at a multiple of
                get_mk_alignment_for_contiguous_layout().
            b: FP8 or FP4 weights [G, N, K] and their scales.
            d: The output, bfloat16, float16 or float32 [M, N].
            grouped_layout: int32 [M], each row's expert or -1 for padding. With `use_psum_layout`, int32 [G], the row
                at which each expert's rows end.
            ensure_zero_padding: Zeroes the rows of d that belong to no expert, in one more launch. If False, they
                stay untouched.
            expected_m_for_psum_layout: A hint, which has no effect.

        Scales, recipes, hints and errors are as in fp8_gemm_nt.
        """
        if epilogue is not None:
            refuse_unsupported(name, epilogue=epilogue)
        variant = variants[bool(use_psum_layout), bool(ensure_zero_padding)]
        scaled_gemm(name, variant, a, b, None, d, recipe, recipe_a, recipe_b, grouped_layout, 0, state.alignment)

    return named(name, call)


def _bf16_dense(name: str, variant: Variant) -> Bf16Dense:
    def call(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        c: Tensor | None = None,
        compiled_dims: str = "nk",
        alpha: None = None,
        epilogue: None = None,
    ) -> None:
        """Writes d = c + a @ b.T for bfloat16 a [M, K] and b [N, K], where K is a multiple of 8.

        The other names, d, c, the other arguments and the errors are as in fp8_gemm_nt. Under the name bf16_gemm_nn, a
        row's bits do not depend on M.
        """
        if alpha is not None or epilogue is not None:
            refuse_unsupported(name, alpha=alpha, epilogue=epilogue)
        bf16_gemm(name, variant, a, b, c, d)

    return named(name, call)


def _bf16_masked(name: str) -> Bf16Masked:
    def call(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        masked_m: Tensor,
        expected_m: int,
        compiled_dims: str = "nk",
        epilogue: None = None,
    ) -> None:
        """As m_grouped_gemm_masked, for plain bfloat16 tensors a [G, M, K] and b [G, N, K]."""
        if epilogue is not None:
            refuse_unsupported(name, epilogue=epilogue)
        bf16_gemm(name, _MASKED, a, b, None, d, masked_m, _expected_rows(name, expected_m))

    return named(name, call)


def _bf16_contiguous(name: str, order: str, zeroes_padding: bool = True) -> Bf16Contiguous:
    variants = _contiguous_variants(order)

    def call(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        grouped_layout: Tensor,
        compiled_dims: str = "nk",
        use_psum_layout: bool = False,
        ensure_zero_padding: bool = zeroes_padding,
        expected_m_for_psum_layout: int | None = None,
        epilogue: None = None,
    ) -> None:
        """As m_grouped_fp8_gemm_nt_contiguous, for plain bfloat16 tensors a [M, K] and b [G, N, K]."""
        if epilogue is not None:
            refuse_unsupported(name, epilogue=epilogue)
        variant = variants[bool(use_psum_layout), bool(ensure_zero_padding)]
        bf16_gemm(name, variant, a, b, None, d, grouped_layout, 0, state.alignment)

    return named(name, call)


def fp8_gemm_nt_skip_head_mid(
    a: Operand,
    b: Operand,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Writes a @ b.T around a gap in each head of d, which stays untouched.

    Args:
        head_splits: (left, middle, right). The product's N columns are heads of left + right, and d has heads of
            left + middle + right.

    The other arguments and the errors are as in fp8_gemm_nt.
    """
    splits = tuple(head_splits) if type(head_splits) is list else head_splits
    scaled_gemm("fp8_gemm_nt_skip_head_mid", _SKIPPING_HEADS, a, b, None, d, recipe, head_splits=splits)


fp8_gemm_nt = _dense("fp8_gemm_nt", _NT)
fp8_gemm_nn = _dense("fp8_gemm_nn", _NN)
fp8_gemm_tn = _dense("fp8_gemm_tn", _TN)
fp8_gemm_tt = _dense("fp8_gemm_tt", _TT)
fp8_fp4_gemm_nt = _dense("fp8_fp4_gemm_nt", _NT)
fp8_fp4_gemm_nn = _dense("fp8_fp4_gemm_nn", _NN)
fp8_fp4_gemm_tn = _dense("fp8_fp4_gemm_tn", _TN)
fp8_fp4_gemm_tt = _dense("fp8_fp4_gemm_tt", _TT)
bf16_gemm_nt = _bf16_dense("bf16_gemm_nt", _NT)
bf16_gemm_nn = _bf16_dense("bf16_gemm_nn", _NN._replace(invariant=True))
bf16_gemm_tn = _bf16_dense("bf16_gemm_tn", _TN)
bf16_gemm_tt = _bf16_dense("bf16_gemm_tt", _TT)

m_grouped_gemm_masked = _masked("m_grouped_gemm_masked")
m_grouped_fp8_gemm_nt_masked = _masked("m_grouped_fp8_gemm_nt_masked")
m_grouped_fp8_fp4_gemm_nt_masked = _masked("m_grouped_fp8_fp4_gemm_nt_masked")
fp8_m_grouped_gemm_nt_masked = _masked("fp8_m_grouped_gemm_nt_masked")
m_grouped_bf16_gemm_nt_masked = _bf16_masked("m_grouped_bf16_gemm_nt_masked")
bf16_m_grouped_gemm_nt_masked = _bf16_masked("bf16_m_grouped_gemm_nt_masked")

m_grouped_fp8_gemm_nt_contiguous = _contiguous("m_grouped_fp8_gemm_nt_contiguous", _GROUPED_NT)
m_grouped_fp8_gemm_nn_contiguous = _contiguous("m_grouped_fp8_gemm_nn_contiguous", _GROUPED_NN)
m_grouped_fp8_fp4_gemm_nt_contiguous = _contiguous("m_grouped_fp8_fp4_gemm_nt_contiguous", _GROUPED_NT)
m_grouped_fp8_fp4_gemm_nn_contiguous = _contiguous("m_grouped_fp8_fp4_gemm_nn_contiguous", _GROUPED_NN)
m_grouped_bf16_gemm_nt_contiguous = _bf16_contiguous("m_grouped_bf16_gemm_nt_contiguous", _GROUPED_NT)
m_grouped_bf16_gemm_nn_contiguous = _bf16_contiguous("m_grouped_bf16_gemm_nn_contiguous", _GROUPED_NN)

# The engines never read padding rows, so their plugins give deep_gemm these calls, which leave them by default.
CALLS_THAT_LEAVE_PADDING = {
    name: make(name, _GROUPED_NT, zeroes_padding=False)
    for name, make in (
        ("m_grouped_fp8_gemm_nt_contiguous", _contiguous),
        ("m_grouped_fp8_fp4_gemm_nt_contiguous", _contiguous),
        ("m_grouped_bf16_gemm_nt_contiguous", _bf16_contiguous),
    )
}
