"""Checks that calls share. Each error names the argument, what came and what is accepted."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..base.encoding import require
from ..base.gpus import Gpu
from ..base.integers import align
from ..base.scalars import at_most
from . import runtime, survey

SCRATCH_ALIGNMENT = 256


def byte_strides(tensor: Tensor) -> list[int]:
    """With 0 for dimensions of size 1, whose strides mean nothing."""
    size = tensor.element_size()
    return [stride * size if length > 1 else 0 for length, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def map_strides(*strides: int) -> Any:
    """Byte strides as a tensor map wants them, with something valid for a dimension of size 1."""
    return tuple(stride or 16 for stride in strides)


def extent(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def require_storage(call: str, name: str, tensor: Tensor) -> None:
    """Refuses the kinds of tensor that have no address, or whose memory does not hold their values."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise NotImplementedError(
            f"{call}: {name} belongs to vmap or another torch.func transform, which is not supported. Call it outside."
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        came = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{call}: {name} is {came}, but must be a dense tensor.")
    refuse_negated(call, name, tensor)


def refuse_negated(call: str, name: str, tensor: Tensor | None) -> None:
    """Torch also conjugates lazily, but that changes only complex values, which no call takes."""
    if tensor is not None and tensor.is_neg():
        raise ValueError(
            f"{call}: {name} is a view that torch negates lazily, but its memory must hold its values. Pass the "
            "result of its resolve_neg()."
        )


def require_memory(call: str, name: str, tensor: Tensor, address: int, needed: int) -> None:
    """Sharding and offloading free a tensor's storage and keep its shape. It needs `needed` bytes from `address`."""
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    held = start + storage.nbytes() - address if start else 0
    if needed and held < needed:
        raise ValueError(
            f"{call}: {name} has {max(0, held)} bytes of memory behind it, but its shape and strides need {needed}. If "
            "its storage was freed or offloaded, bring it back first."
        )


def pair(call: str, name: str, operand: Any) -> Sequence[Any]:
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        came = f"has {len(operand)} parts" if isinstance(operand, (tuple, list)) else f"is a {type(operand).__name__}"
        raise TypeError(f"{call}: {name} {came}, but must be a pair (values, scales).")
    return operand


def refuse_unsupported(call: str, **arguments: Any) -> None:
    """For DeepGEMM's arguments that change the result and have no counterpart here."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{call}: {name} is {value!r}, but is not supported. Leave it out.")


class Arguments:
    """One call's tensors by name, while they are being checked."""

    def __init__(self, call: str, tensors: dict[str, Any], outputs: Sequence[str]) -> None:
        self.call, self.tensors, self.outputs = call, tensors, outputs
        self.survey = survey.current.get()
        self.scratch_offsets: dict[str, int] = {}
        self.scratch_bytes = 0
        self.may_be_output: set[str] = set()  # inputs that may be the very tensor that is the last output

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.call}: {message}")

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Asks for a contiguous tensor that launches can name. Each call gets its own, and it may hold anything.

        The result has that tensor's shape, strides and type, but no memory.
        """
        tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
        self.scratch_offsets[name] = self.scratch_bytes
        self.scratch_bytes += align(tensor.nbytes, SCRATCH_ALIGNMENT)
        return tensor

    def rename(self, old: str, new: str) -> None:
        self.tensors = {new if name == old else name: tensor for name, tensor in self.tensors.items()}

    def tensor(self, name: str, dtypes: Sequence[torch.dtype], *dims: int) -> Tensor:
        require(self.call, name, self.tensors[name], tuple(dtypes), dims)
        return self.tensors[name]

    def shape(self, name: str, expected: Sequence[int], reason: str) -> None:
        if (shape := tuple(self.tensors[name].shape)) != tuple(expected):
            raise self.error(f"{name} has shape {shape}, but must have shape {tuple(expected)} {reason}.")

    def limit(self, what: str, value: int, most: int) -> None:
        at_most(self.call, what, value, most)

    def contiguous(self, name: str) -> None:
        if not (tensor := self.tensors[name]).is_contiguous():
            raise self.error(f"{name} has strides {tensor.stride()}, but must be contiguous.")

    def rows_contiguous(self, name: str) -> None:
        tensor = self.tensors[name]
        if tensor.numel() and tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
            raise self.error(f"{name} has strides {tensor.stride()}, but its last dimension must be contiguous.")

    def rows_aligned(self, name: str, tensor: Tensor | None = None) -> None:
        """As TMA and 16-byte loads need. `tensor` is a view of the argument to check in its place."""
        given = self.tensors[name]
        if tensor is None:
            self.rows_contiguous(name)
            tensor = given
        if not tensor.numel():
            return
        outer = list(zip(tensor.shape, byte_strides(tensor), strict=True))[:-1]
        if tensor.data_ptr() % 16 or any(length > 1 and (stride % 16 or not stride) for length, stride in outer):
            raise self.error(
                f"{name} has strides {given.stride()} and starts {given.data_ptr() % 16} bytes past a 16-byte "
                "boundary, but its rows must be distinct and aligned to 16 bytes. Pass a contiguous copy."
            )

    def writable(self, name: str) -> None:
        """No two elements may share memory, as in an expanded tensor."""
        self.rows_contiguous(name)
        tensor, reach = self.tensors[name], 1
        for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if length > 1 and stride < reach and tensor.numel():
                raise self.error(f"{name} has strides {tensor.stride()}, but its elements must not overlap.")
            reach += (length - 1) * stride

    @cached_property
    def device(self) -> torch.device:
        """The one GPU that holds all the tensors."""
        devices = {name: tensor.device for name, tensor in self.tensors.items() if tensor is not None}
        first, device = next(iter(devices.items()))
        if device.type != "cuda" and device not in runtime.runtimes and not (self.survey and device.type == "meta"):
            raise self.error(
                f"{first} is on {device}, but must be on a CUDA device. sm12x_gemm.reference runs on any device."
            )
        for name, other in devices.items():
            if other != device:
                raise self.error(f"{name} is on {other}, but must be on {device} with {first}.")
        return device

    @property
    def runtime(self) -> runtime.Runtime:
        return runtime.runtime_for(self.device)

    @property
    def gpu(self) -> Gpu:
        """The card that plans are made for."""
        return self.survey.gpu if self.survey else self.runtime.gpu

    @property
    def sms(self) -> int:
        """How many SMs the launches may use."""
        return self.survey.gpu.sms if self.survey else runtime.usable_sms(self.device)

    @property
    def is_capped(self) -> bool:
        """Whether the user keeps some SMs for other work."""
        return not self.survey and self.sms < self.runtime.sms

    def check_device(self) -> None:
        """For a call that may return before it needs the runtime: even an empty one must be on a supported GPU."""
        device = self.device
        if not self.survey:
            runtime.runtime_for(device)

    def pairs_that_must_not_overlap(self) -> list[tuple[int, int, int, int, bool]]:
        """(output, other, below, above, may coincide): they overlap if below < output - other < above."""

        def may_coincide(name: str, other: Tensor, output: Tensor) -> bool:
            return name in self.may_be_output and byte_strides(other) == byte_strides(output)

        found = [(i, name, t) for i, (name, t) in enumerate(self.tensors.items()) if t is not None and t.numel()]
        return [
            (
                i,
                j,
                -extent(output),
                extent(other),
                output_name == self.outputs[-1] and may_coincide(name, other, output),
            )
            for i, output_name, output in found
            if output_name in self.outputs
            for j, name, other in found
            if j < i
        ]
