"""The operations of `linear`: that of a plain layer, and that of one with stages or several weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...base.environment import environment
from ...base.formats import FLOAT_TYPES, Quantising
from ...core import planner
from ...core.arguments import Arguments
from ...core.costs import estimate
from ...core.launch import Launch, announce, choose
from ...core.operation import operation
from ..matmul.activation import Activation, rows_of_a_column
from ..matmul.norm import MAX_NORM_K, NORM_INPUTS, NORM_OUTPUTS, check_norm, row_fields
from ..matmul.operand import WeightNames
from ..matmul.tokens import with_aligned_rows
from .feed import Feed, Stage
from .joined import MAX_WEIGHTS, JoinedPlan, JoinedProblem, joined_us
from .product import Gate, Product
from .tokens import TokensProblem

NAMES = WeightNames("weight", "weight_scales", "global_scale", "the weight's zeros", "bias")
# The first weight of a list keeps the names that a single one has.
LISTED = (
    NAMES,
    *(
        WeightNames._make(
            [*(f"weight[{at}]{part}" for part in ("", ".scales", ".global_scale", ".zeros")), f"bias[{at}]"]
        )
        for at in range(1, MAX_WEIGHTS)
    ),
)
OUTS = "out", *(f"out[{at}]" for at in range(1, MAX_WEIGHTS))
NORM_LAUNCH_US = 0.8  # what a norm takes more in a launch of its own than in each block of the product
ESTIMATE_SLACK = 1.01  # where the estimates differ by less, fewer launches win
NORM_PREFETCH_SHARE = 2  # of the usual prefetch, since memory would idle during a block's norm too


def _check_tokens(arguments: Arguments) -> Tensor:
    x = arguments.tensor("x", [torch.bfloat16, torch.float16], 2)
    arguments.rows_aligned("x")
    return x


@operation("linear", inputs=("x", *NAMES), outputs=("out",), first_input=with_aligned_rows)
def linear(arguments: Arguments, format: str, quantize_input: Quantising) -> list[Launch]:
    x, product = _check_tokens(arguments), Product(arguments, NAMES, "out", format, quantize_input)
    if not product.out[1].numel():
        return []
    product.announce()
    feed = Feed(arguments, ("x", x), [product.form])
    return feed.launches + product.launches(feed)


def _first_stage(arguments: Arguments, norm: tuple[float, float] | None, gate: Gate | None) -> Stage | None:
    x, out = arguments.tensors["x"], arguments.tensors["norm.out"]
    if norm:
        form, fields = check_norm(arguments, *norm)
        problem = TokensProblem(x.shape[1], FLOAT_TYPES[x.dtype], form)
        return Stage(problem, fields, len(x), None if out is None else ("norm.out", out))
    if gate:
        k = x.shape[1] // rows_of_a_column(gate.activation)
        arguments.limit("K (the columns of weight) with input_activation", k, MAX_NORM_K)
        return gate.stage(("x", x), k, x.dtype)
    return None


def _joined_problems(products: Sequence[Product], stage: Stage | None) -> list[JoinedProblem]:
    """Those that one launch could serve at some number of rows: with the norm, and then without."""
    if environment().batch_invariant or any(each.most_exact == 0 for each in products):
        return []
    parts = tuple(replace(each.problem, m=1, only_few=False, aligned=True, whole_scales=False) for each in products)
    norms = [stage.problem.norm] if stage and stage.problem.norm else []
    every = (JoinedProblem(products[0].problem.m, parts, norm) for norm in (*norms, *[None] * (len(parts) > 1)))
    return [problem for problem in every if problem.sizes]


def _is_worthwhile(arguments: Arguments, problem: JoinedProblem, products: Sequence[Product]) -> bool:
    """A very large weight may be sooner done by the tile kernel, even after a launch for the norm."""
    if problem.m > problem.sizes[-1]:
        return False
    gpu, (first, *others) = arguments.gpu, products
    if others:
        return True
    alone = ESTIMATE_SLACK * estimate(planner.plan(first.problem, gpu), first.problem, gpu)
    return joined_us(planner.plan(problem, gpu), problem, gpu) <= alone + NORM_LAUNCH_US  # type: ignore[arg-type]


def _joined(
    arguments: Arguments, problem: JoinedProblem, products: Sequence[Product], stage: Stage | None
) -> list[Launch]:
    plan: JoinedPlan = choose(problem, arguments)
    rows, share = sum(part.matrix.n for part in problem.parts), NORM_PREFETCH_SHARE if stage else 1
    fields: dict[str, Any] = {
        f"product{at}": each.stream_fields(share * each.weight.matrix.n / rows) for at, each in enumerate(products)
    }
    if stage and problem.norm:
        before, tokens = [], {"norm": stage.source, "normed": row_fields(*stage.out or ("", None))}
    else:
        feed = Feed(arguments, ("x", arguments.tensors["x"]), [None], stage)
        before, tokens = feed.launches, {"x": row_fields(*feed.plain)}
    return [*before, Launch(plan, plan.block_ranges[-1][1], fields | tokens | {"m": problem.m})]


@operation(
    "staged_linear",
    inputs=("x", *NORM_INPUTS, *(name for names in LISTED for name in names)),
    outputs=(*NORM_OUTPUTS, *reversed(OUTS)),
    first_input=with_aligned_rows,
)
def staged_linear(
    arguments: Arguments,
    formats: tuple[str, ...],
    wishes: tuple[Quantising, ...],
    norm: tuple[float, float] | None,
    input_activation: Activation | None,
    activation: Activation | None,
    limit: float | None,
) -> list[Launch]:
    x, gate = _check_tokens(arguments), Gate(activation, limit) if activation else None
    products = [Product(arguments, *each, gate) for each in zip(LISTED, OUTS, formats, wishes, strict=False)]
    stage = _first_stage(arguments, norm, Gate(input_activation, limit) if input_activation else None)
    if not len(x):
        return []
    # The blocks of small weights come first, as they wait on memory's latency more than on its bandwidth.
    products.sort(key=lambda each: each.weight.values.numel())
    joined = _joined_problems(products, stage)
    for product in products:
        product.announce()
    forms = dict.fromkeys((None, *(each.quantised_form for each in products)))
    for problem in (*joined, *(replace(stage.problem, tokens=form) for form in forms if stage)):
        announce(problem, arguments)
    if one := next((problem for problem in joined if _is_worthwhile(arguments, problem, products)), None):
        return _joined(arguments, one, products, stage)
    feed = Feed(arguments, ("x", x), [each.form for each in products], stage)
    return feed.launches + [launch for each in products for launch in each.launches(feed)]
