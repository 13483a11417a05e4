"""The one way from a public call to its launches. Checks and planning run once for each kind of arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _increment_version

from ..base.settings import get_pdl, state
from . import planner, runtime, survey
from .arguments import Arguments, extent, require_memory, require_storage
from .gradients import sources_among
from .launch import BoundLaunch, Launch
from .likeness import likeness_test

MAX_KINDS_FOR_A_KEY = 32  # an older one is prepared again if it returns

# The types of arguments met so far that have no __torch_dispatch__ of their own.
ordinary_types: set[type] = {Tensor, type(None)}


def plain(value: Any) -> Any:
    """Options or sizes in one spelling. A look-up cannot tell 3 from 3.0 or NumPy's 3, so the checks must not."""
    if isinstance(value, tuple | list):
        return tuple([plain(each) for each in value])
    if type(value).__module__ == "numpy" and value.ndim == 0:
        value = value.item()
    return int(value) if isinstance(value, float) and value.is_integer() else value


def plain_sizes(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([int(size) if isinstance(size, bool) else size for size in plain(sizes)])


class _PreparedCall:
    """All that is left to do for each call of one kind, given its tensors' addresses."""

    def __init__(self, tensors: Sequence[Any], arguments: Arguments, launches: Sequence[Launch]) -> None:
        self.call, self.names, self.takes = arguments.call, list(arguments.tensors), likeness_test(tensors)
        given = [(index, tensor) for index, tensor in enumerate(tensors) if tensor is not None]
        self.requires_grad = any(tensor.requires_grad for _, tensor in given)
        self.scratch_bytes = arguments.scratch_bytes
        self.device = arguments.device if self.scratch_bytes else None
        self.extents = [(index, extent(tensor)) for index, tensor in given]
        self.last_checked = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        self.pairs_kept_apart = arguments.pairs_that_must_not_overlap() if launches else []
        # The scratch tensors share one allocation, whose address follows those of the arguments.
        places = {name: (index, 0) for index, name in enumerate(self.names)}
        places |= {name: (len(self.names), offset) for name, offset in arguments.scratch_offsets.items()}
        self.launches = [BoundLaunch(launch, arguments.runtime, places) for launch in launches]

    def takes_addresses(self, tensors: Sequence[Any], addresses: Sequence[int]) -> bool:
        """Whether the tensors are aligned as the first ones were. It raises if one lacks its memory or they overlap."""
        last_checked = self.last_checked
        for index, needed in self.extents:
            if (address := addresses[index]) != last_checked[index]:
                if (address - last_checked[index]) % 16:
                    return False
                require_memory(self.call, self.names[index], tensors[index], address, needed)
                last_checked[index] = address
        for output, other, below, above, may_coincide in self.pairs_kept_apart:
            distance = addresses[output] - addresses[other]
            if below < distance < above and (distance or not may_coincide):
                raise ValueError(f"{self.call}: {self.names[output]} overlaps {self.names[other]}, but must lie apart.")
        return True


@dataclass(frozen=True, slots=True, eq=False)
class Dispatcher:
    """Runs one operation on real tensors."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    prepare: Callable[..., Sequence[Launch]]

    def _check_and_plan(
        self, call: str, tensors: Sequence[Any], options: Any, sizes: Any
    ) -> tuple[Arguments, Sequence[Launch]]:
        named = dict(zip(self.inputs + self.outputs, tensors, strict=True))
        for name, tensor in named.items():
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                require_storage(call, name, tensor)
                require_memory(call, name, tensor, tensor.data_ptr(), extent(tensor))
        arguments = Arguments(call, named, self.outputs)
        return arguments, self.prepare(arguments, *plain_sizes(sizes), *plain(options))

    def _prepare(self, key: Any, call: str, tensors: list[Any], options: Any, sizes: Any) -> _PreparedCall | None:
        """Takes a call of a new kind. The result is None if only its kernels are asked for."""
        arguments, launches = self._check_and_plan(call, tensors, options, sizes)
        if state.compile_only:
            # A warm-up over every M must not push the calls in use out of `runtime.prepared`.
            for launch in launches:
                arguments.runtime.function(launch.plan)
            return None
        prepared = _PreparedCall(tensors, arguments, launches)
        if len(runtime.prepared) >= runtime.MAX_REMEMBERED:
            runtime.prepared.clear()
        runtime.prepared[key] = (prepared, *runtime.prepared.get(key, ()))[:MAX_KINDS_FOR_A_KEY]
        return prepared

    def run(
        self, call: str, inputs: list[Any], outputs: list[Any], options: Any, sizes: Any, only_usual: bool = False
    ) -> bool:
        """With `only_usual`, it does nothing and returns False if a tensor has a new type or needs a gradient.

        Every eager call comes this way, so it is one function that asks each tensor as little as it can.
        """
        tensors = inputs + outputs
        if survey.current.get():
            self._check_and_plan(call, tensors, options, sizes)
            return True
        addresses = []
        try:
            for tensor in tensors:
                if tensor is None:
                    addresses.append(0)
                elif type(tensor) not in ordinary_types and only_usual:
                    return False
                elif tensor.is_nested:
                    raise TypeError("a nested tensor must not reach the test of likeness")
                else:
                    addresses.append(tensor.data_ptr())
            # Two shapes keep most kinds of call apart. Those that share a key are tested one after another.
            key = self, call, options, sizes, tensors[0].shape, tensors[-1].shape, state.num_sms, *planner.forced_plans
            known = runtime.prepared.get(key, ())
        except (AttributeError, TypeError, RuntimeError):
            if (without_lists := plain(options)) != options:
                return self.run(call, inputs, outputs, without_lists, sizes, only_usual)
            # An argument is no tensor or has no address, or an option cannot be hashed. The checks will say which.
            self._check_and_plan(call, tensors, options, sizes)
            raise
        for prepared in known:
            if prepared.takes(tensors):
                if prepared.requires_grad and only_usual and is_grad_enabled():
                    return False
                placed = runtime.placed.get(place := (prepared, *addresses))
                if placed or prepared.takes_addresses(tensors, addresses):
                    break
        else:
            if only_usual and sources_among(tensors):
                return False
            if (prepared := self._prepare(key, call, tensors, options, sizes)) is None:
                return True
            prepared.takes_addresses(tensors, addresses)  # only its check for overlap is left to fail
            placed, place = None, (prepared, *addresses)
        if state.compile_only or not prepared.launches:
            return True
        address = 0
        if prepared.scratch_bytes:
            # It is freed on return. Torch's allocator then gives it only to later work on this stream.
            scratch = torch.empty(prepared.scratch_bytes, dtype=torch.uint8, device=prepared.device)
            address = scratch.data_ptr()
        if placed and placed[0] == address:
            ready = placed[1]
        else:
            addresses.append(address)
            ready = []
            for launch in prepared.launches:
                ready.append((launch.start, launch.parameters(addresses)))
            if len(runtime.placed) >= runtime.MAX_REMEMBERED:
                runtime.placed.clear()
            runtime.placed[place] = address, ready
        # Autograd then notices if it has saved an output's old values.
        _increment_version(outputs if len(outputs) == 1 else [each for each in outputs if each is not None])
        pdl = get_pdl()
        for start, parameters in ready:
            start(parameters, pdl)
        return True
