"""The operation behind `expert_block`, which picks its route."""

from ...base.environment import environment
from ...base.formats import FEW_TOKENS, Quantising
from ...core.arguments import Arguments
from ...core.launch import Launch
from ...core.operation import operation
from ..matmul.activation import Activation
from ..matmul.norm import NORM_INPUTS, NORM_OUTPUTS
from ..matmul.tokens import with_aligned_rows
from ..moe.layer import W2, W13
from .block import ROUTER, SHARED, Choosing, Formats, check_block
from .routes import FewTokens, ManyTokens


@operation(
    "expert_block",
    inputs=(
        *("x", *W13, *W2, "expert_map"),
        *(*ROUTER, "router.choice_bias", "router.table"),
        *(*SHARED[0], *SHARED[1], "shared.gate"),
        *(*NORM_INPUTS, "padding", "token_ids"),
    ),
    outputs=(*NORM_OUTPUTS, "topk_ids", "topk_weights", "out"),
    first_input=with_aligned_rows,
)
def expert_block(
    arguments: Arguments,
    formats: Formats,
    choosing: Choosing,
    shared_formats: Formats | None,
    norm: tuple[float, float] | None,
    activation: Activation,
    limit: float | None,
    quantize_input: Quantising,
    decode_only: bool,
) -> list[Launch]:
    block = check_block(arguments, formats, choosing, shared_formats, norm, activation, limit)
    most_exact, tokens = block.layer.quantises_beyond(arguments, quantize_input), len(block.layer.x)
    few = None if most_exact == 0 or environment().batch_invariant else FewTokens(arguments, block)
    many = None if few and decode_only else ManyTokens(arguments, block, shared_formats, quantize_input)
    if not tokens:
        return []
    # Both routes are announced, so that a manifest, and a warm-up, covers every number of tokens.
    if few:
        few.announce()
    if many:
        many.announce(most_exact)
    if few and tokens <= FEW_TOKENS:
        return few.launches()
    assert many
    return many.launches(most_exact)
