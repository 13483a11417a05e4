"""An operation as a torch operator: how compilers, tracers, tensor subclasses and autograd come to see it."""

import re
from ast import literal_eval
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import gradients
from .arguments import refuse_negated
from .dispatch import Dispatcher

_library = torch.library.Library("sm12x_gemm", "FRAGMENT")
_ARGUMENTS = "str call, Tensor?[] inputs, Tensor(a!)[] outputs, str options, SymInt[] sizes, int[] types"

# Inductor cannot compile an operator that is given these types, so they travel as bytes. `types` has an index into
# this for each tensor, which is 0 for one that travels as it is.
_SENT_AS_BYTES = (None, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)
_ABSENT = -1  # in `types`, for an output that is None. A list that an operator writes to cannot hold one


def _with_absent(outputs: list[Any], types: list[int], count: int) -> list[Any]:
    given = iter(outputs)
    return [None if kind == _ABSENT else next(given) for kind in types[-count:]]


_library.define("copy_bytes(Tensor x) -> Tensor")
_library.impl("copy_bytes", lambda x: x.view(torch.uint8).clone(), "CompositeExplicitAutograd")


def as_bytes(x: Tensor) -> Tensor:
    """The bytes of UE8M0 or FP4 values, for torch operations to work on. Inductor may fail to load from a mere view."""
    return torch.ops.sm12x_gemm.copy_bytes(x) if is_compiling() else x.view(torch.uint8)


@lru_cache(maxsize=256)
def _parse_options(text: str) -> Any:
    return literal_eval(re.sub(r"\binf(?=[,)])", "1e999", text))  # infinity has no literal


def _constant(option: Any) -> Any:
    """With dynamic shapes, the numbers among the options are symbols. This ties the graph to their values."""
    if isinstance(option, (tuple, list)):
        return tuple([_constant(each) for each in option])
    # Dynamo shows a symbol as a plain number. In torch 2.9 it cannot trace a union of types, so these are tuples.
    if isinstance(option, (torch.SymInt, torch.SymFloat, torch.SymBool)) or (
        is_compiling() and isinstance(option, (int, float))
    ):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(option)
    return option


def define_operator(
    name: str, dispatcher: Dispatcher, first_input: Callable[[Tensor], Tensor] | None
) -> Callable[..., None]:
    """Defines sm12x_gemm::NAME, and returns a function that calls it with the arguments of an Operation."""

    def check_signs(call: str, tensors: list[Any]) -> None:
        """Inside a subclass or a mode, torch hides a lazy negation from the look-up of repeated calls."""
        for tensor_name, tensor in zip(dispatcher.inputs + dispatcher.outputs, tensors, strict=True):
            refuse_negated(call, tensor_name, tensor)

    def run(call: str, inputs: list[Any], outputs: list[Any], options: str, sizes: list[int], types: list[int]) -> None:
        check_signs(call, tensors := inputs + _with_absent(outputs, types, len(dispatcher.outputs)))
        tensors = [x.view(_SENT_AS_BYTES[kind]) if kind > 0 else x for x, kind in zip(tensors, types, strict=True)]
        if first_input:
            tensors[0] = first_input(tensors[0])
        dispatcher.run(call, tensors[: len(inputs)], tensors[len(inputs) :], _parse_options(options), tuple(sizes))

    def run_on_meta(call: str, inputs: list[Any], outputs: list[Any], *rest: Any) -> None:
        check_signs(call, inputs + _with_absent(outputs, rest[-1], len(dispatcher.outputs)))
        # One meta tensor among real ones leads here too, and is for the checks to refuse.
        if not all(each is None or each.is_meta for each in inputs + outputs):
            run(call, inputs, outputs, *rest)

    def run_with_history(call: str, inputs: list[Any], outputs: list[Any], *rest: Any) -> None:
        if sources := gradients.sources_among(inputs + outputs):
            named = zip(dispatcher.outputs, _with_absent(outputs, rest[-1], len(dispatcher.outputs)), strict=True)
            gradients.check_outputs(call, {name: each for name, each in named if each is not None}, inputs)
        with torch._C._AutoDispatchBelowAutograd():
            operator(call, inputs, outputs, *rest)
        if sources:
            gradients.mark_written(call, outputs, sources)

    _library.define(f"{name}({_ARGUMENTS}) -> ()", tags=[torch.Tag.needs_exact_strides])
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, run_on_meta, "Meta")
    _library.impl(name, run_with_history, "Autograd")
    operator = getattr(torch.ops.sm12x_gemm, name).default

    def call_operator(call: str, inputs: list[Any], outputs: list[Any], options: Any, sizes: Any) -> None:
        tensors = inputs + outputs
        types = [_SENT_AS_BYTES.index(x.dtype) if x is not None and x.dtype in _SENT_AS_BYTES else 0 for x in tensors]
        sent = [x.view(torch.uint8) if kind else x for x, kind in zip(tensors, types, strict=True)]
        types = [_ABSENT if x is None and at >= len(inputs) else types[at] for at, x in enumerate(tensors)]
        written = [x for x in sent[len(inputs) :] if x is not None]
        operator(call, sent[: len(inputs)], written, f"{_constant(options)}", list(sizes), types)

    return call_operator
