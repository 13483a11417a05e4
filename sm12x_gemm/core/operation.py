"""@operation: the one way to define a call, for eager use and as a torch operator of its own name."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch._C import _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import gradients
from .arguments import require_storage
from .dispatch import Dispatcher, ordinary_types, plain, plain_sizes
from .launch import Launch
from .operator import define_operator


class Operation(Protocol):
    def __call__(
        self,
        call: str,
        inputs: list[Any],
        outputs: list[Any],
        options: tuple[Any, ...] = (),
        sizes: tuple[int, ...] = (),
    ) -> None:
        """Writes into `outputs`. `call` is the public name, for messages.

        Any tensor but the first input and the last output may be None.
        `options` are literals, which torch.compile takes as constants. `sizes` may vary within one compiled graph.
        """


def _needs_operator(call: str, dispatcher: Dispatcher, inputs: list[Any], outputs: list[Any]) -> bool:
    """Whether an unusual eager call must go through torch's dispatcher. It refuses what neither way can serve."""
    if _is_tracing():
        raise NotImplementedError(
            f"{call}: torch.jit.trace cannot record this call. Use torch.export or torch.compile."
        )
    given = [each for each in inputs + outputs[:-1] if each is not None] + outputs[-1:]
    if not all(isinstance(each, Tensor) for each in given):
        return False  # the checks will name the argument
    tensors = inputs + outputs
    for name, tensor in zip(dispatcher.inputs + dispatcher.outputs, tensors, strict=True):
        if tensor is not None and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
            require_storage(call, name, tensor)
            ordinary_types.add(type(tensor))
    if forward_ad._current_level >= 0:
        gradients.refuse_tangents(call, tensors)
    is_ordinary = ordinary_types.issuperset(map(type, tensors))
    return not is_ordinary or is_in_torch_dispatch_mode() or bool(gradients.sources_among(tensors))


def operation(
    name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], first_input: Callable[[Tensor], Tensor] | None = None
) -> Callable[[Callable[..., Sequence[Launch]]], Operation]:
    """Turns `prepare(arguments, *sizes, *options)` into an Operation, and defines the operator sm12x_gemm::NAME.

    `prepare` finds the tensors in its Arguments under the names given here. It checks them, may ask for scratch
    tensors, and returns the launches in order: none if there is nothing to do. It runs once for each combination of
    shapes, strides, types, alignments, sizes and options, so it must depend on nothing else. It gets lists as tuples,
    and whole numbers of any type as ints. True and 1 are the same option, so it must treat them alike.

    `first_input` may put a copy in the place of the first input. It runs on real tensors under torch.compile too, since
    a traced graph does not know a tensor's offset.
    """

    def define(prepare: Callable[..., Sequence[Launch]]) -> Operation:
        dispatcher = Dispatcher(inputs, outputs, prepare)
        run, through_operator = dispatcher.run, define_operator(name, dispatcher, first_input)

        def call_operation(
            call: str,
            inputs: list[Any],
            outputs: list[Any],
            options: tuple[Any, ...] = (),
            sizes: tuple[int, ...] = (),
        ) -> None:
            if is_compiling():
                return through_operator(call, inputs, outputs, options, sizes)
            if first_input:
                inputs[0] = first_input(inputs[0])
            # Torch's dispatcher would double the cost of an eager call, so only a call that needs it goes there.
            is_watched = is_in_torch_dispatch_mode() or _is_tracing() or forward_ad._current_level >= 0
            if is_watched or not run(call, inputs, outputs, options, sizes, True):
                if _needs_operator(call, dispatcher, inputs, outputs):
                    return through_operator(call, inputs, outputs, plain(options), plain_sizes(sizes))
                run(call, inputs, outputs, options, sizes)

        return call_operation

    return define
