"""Checkpoints that stack their experts, as `gate_up_proj` or `up_proj` and `down_proj`, with an entry for each one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..weights.schemes import Scheme

# What follows the projection's name, and the name that `Linear` has for the same tensor.
_NAMES = {
    "": "weight",
    "_blocks": "weight",
    **dict.fromkeys(("_scale", "_scales", "_scale_inv", "_weight_scale", "_weight_scale_inv"), "weight_scale"),
    "_weight_scale_2": "weight_scale_2",
    "_input_scale": "input_scale",
    "_bias": "bias",
}


def _is_transposed(state: dict[str, Any], prefix: str, shapes: dict[str, tuple[int, int]]) -> bool:
    """Whether K comes first, as in gpt-oss's bf16 experts. If one projection is square, the other tells."""
    sizes = {prefix + projection: shape for projection, shape in shapes.items()}
    given = {key: tuple(state[key].shape[1:]) for key in sizes if isinstance(state.get(key), Tensor)}
    if given and all(shape == sizes[key] == shape[::-1] for key, shape in given.items()):
        raise ValueError(
            f"load_state_dict: {next(iter(given))} is square, so its shape does not tell whether it is transposed. "
            "Load it together with a projection that is not, or load each expert by itself."
        )
    return bool(given) and all(shape == sizes[key][::-1] for key, shape in given.items())


def unstack(
    state: dict[str, Any],
    prefix: str,
    scheme: Scheme,
    sizes: tuple[int, int, int],
    halves: Callable[[Tensor], tuple[Tensor, ...]],
    is_gated: bool,
) -> None:
    """`sizes` are the experts, the hidden size and the width. `halves` splits rows into the gate's and the up rows."""
    experts, hidden, width = sizes
    first = {"gate_up_proj": (2 * width, hidden)} if is_gated else {"up_proj": (width, hidden)}
    shapes = first | {"down_proj": (hidden, width)}
    is_transposed = _is_transposed(state, prefix, shapes)
    for projection in shapes:
        for suffix, name in _NAMES.items():
            if not isinstance(stack := state.get(key := f"{prefix}{projection}{suffix}"), Tensor):
                continue
            del state[key]
            stack = stack.expand(experts) if stack.numel() == 1 else stack.flatten(2) if stack.dim() == 4 else stack
            if len(stack) != experts:
                raise ValueError(f"load_state_dict: {key} holds {len(stack)} experts, but must hold {experts}.")
            if (projection, name) == ("gate_up_proj", "weight_scale") and width % scheme.block_rows:
                raise ValueError(
                    f"load_state_dict: {key} is stacked, which needs a width that is a multiple of the block's "
                    f"{scheme.block_rows} rows. It is {width}, so a block may hold both gate rows and up rows."
                )
            for expert, tensor in enumerate(stack.mT if is_transposed and stack.dim() == 3 else stack):
                parts = {projection: tensor}
                if projection == "gate_up_proj":
                    both = (tensor, tensor) if tensor.numel() == 1 else halves(tensor)
                    parts = dict(zip(("gate_proj", "up_proj"), both, strict=False))
                state.update({f"{prefix}{expert}.{each}.{name}": part for each, part in parts.items()})
