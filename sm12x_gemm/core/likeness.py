"""Tells whether a call's tensors are like those of an earlier call in all but their addresses."""

from collections.abc import Callable, Sequence
from operator import itemgetter

from torch import Tensor
from torch._C._dynamo.guards import TensorGuards


def likeness_test(tensors: Sequence[Tensor | None]) -> Callable[[Sequence[Tensor | None]], bool]:
    """A test of other tensors for these ones' classes, shapes, strides, types, devices and flags. It keeps none alive.

    The flags are requires_grad and torch's dispatch keys, such as the one for a lazy negation. Torch compares all this
    in one call, in a fifth of the time that reading it from Python takes. The test must never be given a nested
    tensor, on which torch aborts.
    """
    first_places: dict[int, int] = {}
    places = [first_places.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]
    absent = [index for index, tensor in enumerate(tensors) if tensor is None]
    # Torch takes each tensor only once, so one that is passed twice must be passed twice again.
    repeats = [(index, first) for index, first in enumerate(places) if index != first and index not in absent]
    distinct = [index for index in first_places.values() if index not in absent]
    # Given one index, itemgetter would return the tensor and not a sequence.
    pick = itemgetter(*distinct) if len(distinct) > 1 else itemgetter(slice(distinct[0], distinct[0] + 1))
    check = TensorGuards(*pick(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def are_alike(others: Sequence[Tensor | None]) -> bool:
        for index in absent:
            if others[index] is not None:
                return False
        for index, first in repeats:
            if others[index] is not others[first]:
                return False
        return check(*pick(others))

    return are_alike
