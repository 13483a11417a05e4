"""Works out from a recipe and a scale tensor which block each scale covers."""

from typing import Any

import torch
from torch import Tensor

from ...base.encoding import FP4
from ...base.formats import SCALE_TYPES, ScaleFormat
from ...base.integers import ceil_div
from ...core.arguments import Arguments

Block = tuple[int, int]

SFA, SFB = "a's scales", "b's scales"
# The blocks that checkpoints have.
FP8_BLOCKS, FP4_BLOCKS = ((128, 128), (1, 128), (32, 32), (1, 32)), ((1, 32),)


def recipe_sizes(arguments: Arguments, name: str, recipe: Any, form: str) -> tuple[int, ...]:
    sizes = tuple(recipe) if isinstance(recipe, tuple | list) else ()
    if len(sizes) != form.count("gran") or sizes[-1] not in (32, 128) or any(s not in (1, 32, 128) for s in sizes):
        raise arguments.error(
            f"{name} is {recipe!r}, but must be {form}, with 1, 32 or 128 rows and a depth of 32 or 128."
        )
    return tuple(map(int, sizes))


def _named_blocks(arguments: Arguments, recipe: Any, recipe_a: Any, recipe_b: Any) -> tuple[Block, Block]:
    """The rows and the depth that a scale of A and a scale of B cover."""
    if recipe_a is None and recipe_b is None:
        recipe = (1, 128, 128) if recipe is None else recipe
        m, n, k = recipe_sizes(arguments, "recipe", recipe, "(gran_m, gran_n, gran_k)")
        return (m, k), (n, k)
    if recipe is not None:
        raise arguments.error(f"recipe is {recipe!r}, but must be None when recipe_a and recipe_b are given.")
    m, k_a = recipe_sizes(arguments, "recipe_a", recipe_a, "(gran_m, gran_k)")
    n, k_b = recipe_sizes(arguments, "recipe_b", recipe_b, "(gran_n, gran_k)")
    return (m, k_a), (n, k_b)


def _scale_format(
    arguments: Arguments, name: str, scales: Tensor, shape: tuple[int, ...], blocks: list[Block]
) -> ScaleFormat:
    """The first of `blocks` that fits. `shape` is (groups, MN, K) of the values, and `scales` has those dimensions."""
    groups, mn, k = shape
    kind = SCALE_TYPES[scales.dtype]
    each_word = 4 if kind == "packed" else 1
    formats = [ScaleFormat(kind, 1 if kind == "packed" else rows, depth) for rows, depth in blocks]
    needs = [(ceil_div(mn, each.rows), ceil_div(k, each.depth * each_word)) for each in formats]
    for each, needed in zip(formats, needs, strict=True):
        if scales.shape == (groups, *needed):
            return each
    given = arguments.tensors[name]
    where = f" in each of {groups} groups" if given.dim() == 3 else ""
    raise arguments.error(
        f"{name} have shape {tuple(given.shape)}, but {mn} x {k} values with {given.dtype} scales for blocks of "
        f"{formats[0].rows} x {formats[0].depth} need {needs[0]}{where}. Name other blocks with recipe=."
    )


def scale_formats(
    arguments: Arguments, sfa: Tensor, sfb: Tensor, m: int, n: int, k: int, groups: tuple[int, int], recipes: Any
) -> tuple[ScaleFormat, ScaleFormat]:
    """A's and B's formats. `groups` has the number of groups in each, and `recipes` the three recipe arguments.

    Clients name one recipe for every checkpoint, and for scales that a transform may or may not have expanded. So B's
    shape has the last word: where two of its blocks give one shape, they also give one result. A may follow B's depth.
    """
    (a_rows, a_depth), (b_rows, b_depth) = _named_blocks(arguments, *recipes)
    stored_as = FP4_BLOCKS if arguments.tensors["b"].dtype == FP4 else FP8_BLOCKS
    b_blocks = [(b_rows, b_depth), (1, b_depth), (b_depth, b_depth), *stored_as]
    b = _scale_format(arguments, SFB, sfb, (groups[1], n, k), b_blocks)
    if stored_as == FP4_BLOCKS and recipes == (None, None, None) and b.type == "packed" and 32 < k <= 128:
        # At a larger K, the shape would show MXFP4's depth.
        raise arguments.error(
            f"a packed word of {SFB} may hold one scale for {k} FP4 values or one for each 32, and no recipe says "
            "which. Name the blocks with recipe_a= and recipe_b=."
        )
    depth_was_wrong = b.depth != b_depth
    a_blocks = [(a_rows, a_depth), (a_rows, b.depth)] if depth_was_wrong else [(a_rows, a_depth)]
    if arguments.tensors["a"].dtype == FP4 and sfa.dtype != torch.int32:
        a_blocks += FP4_BLOCKS
    a = _scale_format(arguments, SFA, sfa, (groups[0], m, k), a_blocks)
    if depth_was_wrong and recipes[1] is None and a.type == "packed" and 32 < k <= 128:
        raise arguments.error(
            f"{SFB} have a depth of {b.depth}, which the recipe does not name, and a packed word of {SFA} may hold one "
            f"scale for {k} values or one for each 32. Name the blocks with recipe_a= and recipe_b=."
        )
    return a, b
