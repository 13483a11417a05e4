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
from .launch import BoundLaunch, Launch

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

    def __init__(self, facts: list[Any], arguments: Arguments, launches: Sequence[Launch]) -> None:
        tensors = list(arguments.tensors.values())
        self.facts, self.call, self.names = facts, arguments.call, list(arguments.tensors)
        self.scratch_bytes = arguments.scratch_bytes
        self.device = arguments.device if self.scratch_bytes else None
        self.device_indices = [None if tensor is None else tensor.get_device() for tensor in tensors]
        self.extents = [0 if tensor is None else extent(tensor) for tensor in tensors]
        self.last_checked = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        self.pairs_kept_apart = arguments.pairs_that_must_not_overlap() if launches else []
        # The scratch tensors share one allocation, whose address follows those of the arguments.
        places = {name: (index, 0) for index, name in enumerate(self.names)}
        places |= {name: (len(self.names), offset) for name, offset in arguments.scratch_offsets.items()}
        self.launches = [BoundLaunch(launch, arguments.runtime, places) for launch in launches]

    def serves(self, tensors: Sequence[Any], addresses: Sequence[int]) -> bool:
        """Whether these tensors have the devices and alignments that it was prepared for. It checks their memory."""
        last_checked = self.last_checked
        for index, address in enumerate(addresses):
            if address != last_checked[index]:
                tensor = tensors[index]
                if (address - last_checked[index]) % 16 or tensor.get_device() != self.device_indices[index]:
                    return False
                require_memory(self.call, self.names[index], tensor, address, self.extents[index])
                last_checked[index] = address
        return True

    def refuse_overlap(self, addresses: Sequence[int]) -> None:
        for output, other, below, above, may_coincide in self.pairs_kept_apart:
            distance = addresses[output] - addresses[other]
            if below < distance < above and (distance or not may_coincide):
                raise ValueError(f"{self.call}: {self.names[output]} overlaps {self.names[other]}, but must lie apart.")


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

    def _prepare(self, call: str, tensors: list[Any], options: Any, sizes: Any, facts: list[Any]) -> Any:
        """Takes a call of a new kind. The result is None if only its kernels are asked for."""
        arguments, launches = self._check_and_plan(call, tensors, options, sizes)
        if state.compile_only:
            # A warm-up over every M must not push the calls in use out of `runtime.prepared`.
            for launch in launches:
                arguments.runtime.function(launch.plan)
            return None
        prepared = _PreparedCall(facts, arguments, launches)
        if len(runtime.prepared) >= runtime.MAX_REMEMBERED:
            runtime.prepared.clear()
        # Calls with the same facts may still differ in their devices and alignments.
        runtime.prepared.setdefault((self, call, options, sizes, *facts), []).append(prepared)
        return prepared

    def run(
        self, call: str, tensors: list[Any], options: tuple[Any, ...], sizes: tuple[int, ...], only_usual: bool = False
    ) -> bool:
        """With `only_usual`, it does nothing and returns False if a tensor has a new type or needs a gradient.

        Every eager call comes this way, so it is one function that reads each tensor once.
        """
        if survey.current.get():
            self._check_and_plan(call, tensors, options, sizes)
            return True
        facts: list[Any] = [state.num_sms, *planner.forced_plans]
        addresses, shape = [], None
        records = only_usual and is_grad_enabled()
        try:
            for tensor in tensors:
                if tensor is None:
                    facts.append(None)
                    addresses.append(0)
                elif (only_usual and type(tensor) not in ordinary_types) or (records and tensor.requires_grad):
                    return False
                else:
                    addresses.append(tensor.data_ptr())
                    facts.append(shape := tensor.shape)
                    # A contiguous tensor's shape tells its strides, which take longer to fetch.
                    facts.append(tensor.is_contiguous() or tensor.stride())
                    facts.append(tensor.dtype)
            # An address also tells the device and the alignment. The last shape keeps apart the sizes of batch that
            # share a buffer, and comparing the other facts is quicker than hashing them.
            placed = runtime.placed.get(place := (self, call, options, sizes, shape, *addresses))
        except (AttributeError, TypeError, RuntimeError):
            if (without_lists := plain(options)) != options:
                return self.run(call, tensors, without_lists, sizes, only_usual)
            # An argument is no tensor or has no address, or an option cannot be hashed. The checks will say which.
            self._check_and_plan(call, tensors, options, sizes)
            raise
        if placed and placed[0].facts == facts:
            prepared, last_scratch, ready = placed
        else:
            for prepared in runtime.prepared.get((self, call, options, sizes, *facts), ()):
                if prepared.serves(tensors, addresses):
                    break
            else:
                if (prepared := self._prepare(call, tensors, options, sizes, facts)) is None:
                    return True
            prepared.refuse_overlap(addresses)
            last_scratch = None
        if state.compile_only or not prepared.launches:
            return True
        address = 0
        if prepared.scratch_bytes:
            # It is freed on return. Torch's allocator then gives it only to later work on this stream.
            scratch = torch.empty(prepared.scratch_bytes, dtype=torch.uint8, device=prepared.device)
            address = scratch.data_ptr()
        if address != last_scratch:
            addresses.append(address)
            ready = [(launch.start, launch.parameters(addresses)) for launch in prepared.launches]
            if len(runtime.placed) >= runtime.MAX_REMEMBERED:
                runtime.placed.clear()
            runtime.placed[place] = prepared, address, ready
        # Autograd then notices if it has saved an output's old values.
        _increment_version(tensors[len(self.inputs) :])
        pdl = get_pdl()
        for start, parameters in ready:
            start(parameters, pdl)
        return True
