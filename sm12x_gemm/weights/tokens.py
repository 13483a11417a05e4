"""How exact an engine's tokens are: the one rule that the plugins and prewarming share."""

from typing import Any, Literal


def quantize_input_for(call: Literal["linear", "moe"], format: str, declares_tokens: bool) -> Any:
    """The `quantize_input` that a plugin passes to `call` for a weight in this format.

    `declares_tokens` is true where the checkpoint declares quantised tokens, as W8A8, W4A8 and W4A4 do. The tokens of a
    weight-only checkpoint always stay in 16 bits.
    """
    return "prefill" if declares_tokens and (call, format) == ("linear", "fp8") else False
