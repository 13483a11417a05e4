"""A checked call of `expert_block`."""

from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

from ...base.encoding import FLOATS
from ...base.formats import FLOAT_TYPES, float_code
from ...base.scalars import whole
from ...core.arguments import Arguments
from ..matmul.activation import Activation
from ..matmul.norm import NormForm, check_norm
from ..matmul.operand import Operand, WeightNames
from ..moe.layer import Layer, check_halves, check_result, routing_fields, weight_names
from .problem import Choice, Scoring

SHARED = weight_names("shared.w13"), weight_names("shared.w2")
ROUTER = WeightNames("router.weight", "router's scales", "router's global scale", "router's zeros", "router.bias")
Choosing = tuple[int, Scoring, bool, int, int, float]  # top_k, scoring, renormalize, groups, top_groups and scale
Formats = tuple[str | None, str | None]


@dataclass(frozen=True)
class Block:
    layer: Layer  # the routed experts, on the normed tokens
    choice: Choice
    chooser: dict[str, Any]  # its fields
    norm: tuple[NormForm, dict[str, Any]] | None
    shared: tuple[Operand, Operand] | None


def _check_vector(arguments: Arguments, name: str, dtypes: Any, length: int, each: str) -> Tensor | None:
    if arguments.tensors[name] is not None:
        arguments.tensor(name, dtypes, 1)
        arguments.shape(name, (length,), f"(one for each {each})")
        arguments.contiguous(name)
    return arguments.tensors[name]


def _check_table(arguments: Arguments, tokens: int, top_k: int) -> bool:
    token_ids = _check_vector(arguments, "token_ids", [torch.int32, torch.int64], tokens, "token")
    if (token_ids is None) != (arguments.tensors["router.table"] is None):
        raise arguments.error("only one of router.table and token_ids is given, but each needs the other.")
    if token_ids is not None:
        table = arguments.tensor("router.table", [torch.int32], 2)
        arguments.shape("router.table", (len(table), top_k), "(top_k experts for each token id)")
        whole(arguments.call, "the number of rows in router.table", len(table), 1, 2**31 - 1)
        arguments.contiguous("router.table")
    return token_ids is not None


def _check_router(arguments: Arguments, x: Tensor, local_experts: int, choosing: Choosing) -> Choice:
    top_k, scoring, renormalize, groups, top_groups, _ = choosing
    weight = arguments.tensor(ROUTER.values, [x.dtype, torch.float32], 2)
    if arguments.tensors["expert_map"] is None:
        arguments.shape(
            ROUTER.values, (local_experts, x.shape[1]), "(a row for each expert, as there is no expert_map)"
        )
    else:
        arguments.shape(ROUTER.values, (len(weight), x.shape[1]), "(a column for each of x)")
        _check_vector(arguments, "expert_map", [torch.int32], len(weight), "row of router.weight")
    arguments.rows_aligned(ROUTER.values)
    _check_vector(arguments, ROUTER.bias, FLOATS, len(weight), "row of router.weight")
    bias = _check_vector(arguments, "router.choice_bias", FLOATS, len(weight), "row of router.weight")
    bias_type, by_table = None if bias is None else FLOAT_TYPES[bias.dtype], _check_table(arguments, len(x), top_k)
    choice = Choice(len(weight), top_k, scoring, renormalize, bias_type, groups, top_groups, by_table)
    if unmet := next((sentence for sentence, is_met in choice.requirements().items() if not is_met), None):
        raise arguments.error(
            f"router has {len(weight)} experts, top_k={top_k}, groups={groups} and top_groups={top_groups}, "
            f"but {unmet}."
        )
    if by_table or top_groups == groups:  # these share the kernels of a router with no groups
        return Choice(len(weight), top_k, scoring, renormalize, None if by_table else bias_type, by_table=by_table)
    return choice


def _check_gate(arguments: Arguments, hidden: int) -> None:
    if arguments.tensors["shared.gate"] is not None:
        gate = arguments.tensor("shared.gate", [arguments.tensors[ROUTER.values].dtype], 1, 2)
        arguments.shape("shared.gate", (1, hidden)[-gate.dim() :], "(one for each column of x)")
        arguments.rows_aligned("shared.gate")


def _choices(arguments: Arguments, name: str, shape: tuple[int, int], dtype: torch.dtype) -> str:
    """The name of the output or, if that is None, of scratch in its place."""
    if arguments.tensors[name] is None:
        arguments.scratch(name := f"own {name}", shape, dtype)
    else:
        arguments.tensor(name, [dtype], 2)
        arguments.shape(name, shape, "(top_k for each token)")
        arguments.contiguous(name)
    return name


def check_block(
    arguments: Arguments,
    formats: Formats,
    choosing: Choosing,
    shared_formats: Formats | None,
    norm_numbers: tuple[float, float] | None,
    activation: Activation,
    limit: float | None,
) -> Block:
    x = arguments.tensor("x", [torch.bfloat16, torch.float16], 2)
    w13, w2 = check_halves(arguments, formats, activation)
    shared = check_halves(arguments, shared_formats, activation, SHARED, 2) if shared_formats else None
    choice = _check_router(arguments, x, len(w13.values), choosing)
    _check_gate(arguments, x.shape[1])
    _check_vector(arguments, "padding", [torch.bool], len(x), "token")
    out, norm, tokens = check_result(arguments), None, ("x", x)
    if norm_numbers:
        norm, tokens = check_norm(arguments, *norm_numbers), ("norm.out", arguments.tensors["norm.out"])
        if tokens[1] is None:
            tokens = "normed", arguments.scratch("normed", x.shape, x.dtype)
    shape = len(x), choice.top_k
    ids = _choices(arguments, "topk_ids", shape, torch.int32)
    weights = _choices(arguments, "topk_weights", shape, torch.float32)
    arguments.check_device()

    routing = routing_fields(arguments, len(w13.values)) | {"ids": ids, "weights": weights, "wide_ids": False}
    routing |= {"ids_stride": 4 * shape[1], "weights_stride": 4 * shape[1], "weights_type": float_code(torch.float32)}
    layer = Layer(tokens, out, w13, w2, routing, choice.top_k, activation, inf if limit is None else limit)
    chooser = {"logits": "logits", "bias": "router.choice_bias", "ids": ids, "weights": weights, "scale": choosing[-1]}
    return Block(layer, choice, chooser, norm, shared)
