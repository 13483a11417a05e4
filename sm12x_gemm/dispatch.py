"""The one way from a public call to a launch. Checks and planning run once for each kind of arguments."""

import sys
from ast import literal_eval
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from . import manifest, plans, runtime, tuning
from .checks import Arguments
from .environment import environment
from .jit.driver import TensorMapShape
from .plans.base import Plan
from .problems import Problem
from .settings import get_pdl, state


@dataclass(frozen=True, slots=True)
class Mapped:
    """A tensor map of one of the call's tensors, which starts `offset` bytes into it."""

    tensor: str
    shape: TensorMapShape
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Job:
    """A launch. The kernel's parameters are the tensor maps, then the named tensors' addresses, then the fields."""

    plan: Plan
    grid: int
    layout: Struct  # of addresses and fields
    pointers: Sequence[str | None]  # None for one that the kernel does not use
    fields: Sequence[int]
    maps: Sequence[Mapped | None] = ()


@dataclass(frozen=True, slots=True)
class Operation:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    prepare: Callable[..., Job | None]  # (Arguments, hint, *options): checks them; None if there is nothing to do


_operations: dict[str, Operation] = {}


def operation(inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Callable[[Callable[..., Job | None]], str]:
    """Registers a function that prepares a call, and gives the name under which `run` finds it."""

    def register(prepare: Callable[..., Job | None]) -> str:
        _operations[prepare.__name__] = Operation(inputs, outputs, prepare)
        return prepare.__name__

    return register


def choose(problem: Problem, held: runtime.Runtime) -> Any:
    manifest.record(problem)
    plan = plans.requested(problem, held.gpu) or tuning.tuned(problem, held.gpu) or plans.plan(problem, held.gpu)
    if environment().log:
        print(f"sm12x_gemm: {problem} runs as {plan}", file=sys.stderr)
    return plan


def _bind(arguments: Arguments, job: Job) -> Callable[[list[int]], None]:
    """All that is left to do for each call, given its tensors' addresses."""
    held, names = arguments.runtime, list(arguments.tensors)
    launch = held.launcher(job.plan, job.grid)
    pack, fields, pointers = job.layout.pack, job.fields, [names.index(name or names[0]) for name in job.pointers]
    maps = [(held.tensor_map(m.shape), names.index(m.tensor), m.offset) if m else (_no_map, 0, 0) for m in job.maps]
    apart = arguments.pairs_that_must_not_overlap()

    def call(addresses: list[int]) -> None:
        for first, second, below, above, may_coincide in apart:
            distance = addresses[first] - addresses[second]
            if below < distance < above and (distance or not may_coincide):
                raise ValueError(f"{arguments_call}: {names[first]} overlaps {names[second]}, but must lie apart.")
        if not state.compile_only:
            params = [encode(addresses[tensor] + offset) for encode, tensor, offset in maps]
            params.append(pack(*[addresses[tensor] for tensor in pointers], *fields))
            launch(b"".join(params), get_pdl())

    arguments_call = arguments.call  # holding `arguments` would keep its tensors alive
    return call


def _no_map(address: int) -> bytes:
    return bytes(128)


def _do_nothing(addresses: list[int]) -> None:
    pass


def _run(name: str, call: str, tensors: Sequence[Any], options: tuple[Any, ...], hint: int) -> None:
    key: Any
    try:
        addresses = [0 if t is None else t.data_ptr() for t in tensors]
        kinds = [t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]
        key = (call, options, hint, state.num_sms, *kinds, *[at & 15 for at in addresses], *plans.forced_plans)
        prepared = runtime.prepared.get(key)
    except (AttributeError, TypeError):
        # Not tensors, or options that cannot be hashed: the checks say which.
        key = prepared = None
    if prepared is None:
        op = _operations[name]
        arguments = Arguments(call, dict(zip(op.inputs + op.outputs, tensors, strict=True)), op.outputs)
        job = op.prepare(arguments, hint, *options)
        prepared = _bind(arguments, job) if job else _do_nothing
        if key is not None:
            runtime.remember(key, prepared)
    prepared(addresses)


def run(
    name: str,
    call: str,
    inputs: list[Any],
    outputs: list[Tensor],
    options: tuple[Any, ...] = (),
    hint: int = 0,
) -> None:
    """`options` are literals, which torch.compile takes as constants; `hint` may vary in a compiled graph."""
    if torch.compiler.is_compiling():
        torch.ops.sm12x_gemm.run(name, call, inputs, outputs, f"{options}", hint)
    else:
        _run(name, call, inputs + outputs, options, hint)


_parse_options = lru_cache(maxsize=256)(literal_eval)


def _run_in_graph(name: str, call: str, inputs: list[Any], outputs: list[Tensor], options: str, hint: int) -> None:
    _run(name, call, inputs + outputs, _parse_options(options), hint)


# Only compiled graphs go through torch's dispatcher, which would double the cost of an eager call.
_library = torch.library.Library("sm12x_gemm", "DEF")
_library.define(
    "run(str name, str call, Tensor?[] inputs, Tensor(a!)[] outputs, str options, SymInt hint) -> ()",
    tags=[torch.Tag.needs_exact_strides],
)
_library.impl("run", _run_in_graph, "CompositeExplicitAutograd")
_library.impl("run", lambda *args: None, "Meta")
