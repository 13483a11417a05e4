"""Passes a public call's operands to the GEMM's operations. Every call comes this way, so it does little."""

from typing import Any

from ...core.arguments import pair
from .launch import gemm, nvfp4_gemm
from .problem import DEFAULT_ALIGNMENT
from .variant import Variant


def _is_triple(operand: Any) -> bool:
    return isinstance(operand, (tuple, list)) and len(operand) == 3


def _refuse_recipes(call: str, **recipes: Any) -> None:
    for name, recipe in recipes.items():
        # fp8_einsum has a recipe by default.
        if recipe is not None and not (name == "recipe" and recipe == (1, 128, 128)):
            raise ValueError(
                f"{call}: {name} is {recipe!r}, but must be left out for NVFP4, which has one kind of block."
            )


def scaled_gemm(
    call: str,
    variant: Variant,
    a: Any,
    b: Any,
    c: Any,
    d: Any,
    recipe: Any,
    recipe_a: Any = None,
    recipe_b: Any = None,
    layout: Any = None,
    expected_m: int = 0,
    alignment: int = DEFAULT_ALIGNMENT,
    head_splits: Any = None,
) -> None:
    recipes = None
    if not (recipe is None and recipe_a is None and recipe_b is None):
        # Repeated calls are looked up by their options, which takes longer if one is a list.
        recipe = tuple(recipe) if type(recipe) is list else recipe
        recipe_a = tuple(recipe_a) if type(recipe_a) is list else recipe_a
        recipe_b = tuple(recipe_b) if type(recipe_b) is list else recipe_b
        recipes = recipe, recipe_a, recipe_b
    if not (type(a) is tuple and type(b) is tuple and len(a) == 2 and len(b) == 2):
        if _is_triple(a) and _is_triple(b):
            _refuse_recipes(call, recipe=recipe, recipe_a=recipe_a, recipe_b=recipe_b)
            inputs = [a[0], b[0], a[1], b[1], a[2], b[2], c, layout]
            return nvfp4_gemm(call, inputs, [d], (variant, "nvfp4", alignment, head_splits, None), (expected_m,))
        if _is_triple(a) or _is_triple(b):
            raise TypeError(
                f"{call}: {'a' if _is_triple(a) else 'b'} has 3 parts, but must be a pair (values, scales), unless "
                "both operands are NVFP4's (values, scales, global scale). `linear` takes NVFP4 weights alone."
            )
        a, b = pair(call, "a", a), pair(call, "b", b)
    (a, sfa), (b, sfb) = a, b
    gemm(call, [a, b, sfa, sfb, c, layout], [d], (variant, "fp8", alignment, head_splits, recipes), (expected_m,))


def bf16_gemm(
    call: str,
    variant: Variant,
    a: Any,
    b: Any,
    c: Any,
    d: Any,
    layout: Any = None,
    expected_m: int = 0,
    alignment: int = DEFAULT_ALIGNMENT,
) -> None:
    gemm(call, [a, b, None, None, c, layout], [d], (variant, "bf16", alignment, None, None), (expected_m,))
