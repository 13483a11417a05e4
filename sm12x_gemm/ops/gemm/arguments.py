"""Passes a public call's operands to the GEMM's operations. Every call comes this way, so it does little."""

from typing import Any

from ...base.settings import state
from ...core.arguments import pair
from .launch import gemm, nvfp4_gemm


def _is_triple(operand: Any) -> bool:
    return isinstance(operand, (tuple, list)) and len(operand) == 3


def _nvfp4_gemm(
    call: str, a: Any, b: Any, c: Any, d: Any, layout: Any, options: tuple[Any, ...], expected_m: int
) -> None:
    grouping, order, form, extra, *recipes = options
    for name, recipe in zip(("recipe", "recipe_a", "recipe_b"), recipes, strict=True):
        # fp8_einsum has a recipe by default.
        if recipe is not None and not (name == "recipe" and recipe == (1, 128, 128)):
            raise ValueError(
                f"{call}: {name} is {recipe!r}, but must be left out for NVFP4, which has one kind of block."
            )
    inputs = [a[0], b[0], a[1], b[1], a[2], b[2], c, layout]
    nvfp4_gemm(call, inputs, [d], (grouping, order, form.replace("fp8", "nvfp4"), extra), (expected_m,))


def scaled_gemm(
    call: str,
    grouping: str,
    order: str,
    a: Any,
    b: Any,
    c: Any,
    d: Any,
    layout: Any,
    expected_m: int,
    recipe: Any,
    recipe_a: Any,
    recipe_b: Any,
    form: str = "fp8",
    extra: Any = 128,
) -> None:
    if grouping in ("indexed", "psum"):
        extra = state.alignment
    if not (recipe is None and recipe_a is None and recipe_b is None):
        # Repeated calls are looked up by their options, which takes longer if one is a list.
        recipe = tuple(recipe) if type(recipe) is list else recipe
        recipe_a = tuple(recipe_a) if type(recipe_a) is list else recipe_a
        recipe_b = tuple(recipe_b) if type(recipe_b) is list else recipe_b
    options = (grouping, order, form, extra, recipe, recipe_a, recipe_b)
    if not (type(a) is tuple and type(b) is tuple and len(a) == 2 and len(b) == 2):
        if _is_triple(a) and _is_triple(b):
            return _nvfp4_gemm(call, a, b, c, d, layout, options, expected_m)
        if _is_triple(a) or _is_triple(b):
            raise TypeError(
                f"{call}: {'a' if _is_triple(a) else 'b'} has 3 parts, but must be a pair (values, scales), unless "
                "both operands are NVFP4's (values, scales, global scale). `linear` takes NVFP4 weights alone."
            )
        a, b = pair(call, "a", a), pair(call, "b", b)
    (a, sfa), (b, sfb) = a, b
    return gemm(call, [a, b, sfa, sfb, c, layout], [d], options, (expected_m,))


def bf16_gemm(
    call: str,
    grouping: str,
    order: str,
    a: Any,
    b: Any,
    c: Any,
    d: Any,
    layout: Any,
    expected_m: int,
    form: str = "bf16",
) -> None:
    alignment = state.alignment if grouping in ("indexed", "psum") else 128
    gemm(call, [a, b, None, None, c, layout], [d], (grouping, order, form, alignment), (expected_m,))
