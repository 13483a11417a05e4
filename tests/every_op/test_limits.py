"""A size past its limit is refused before anything is allocated for it. The inputs are broadcast, so take no memory."""

import pytest
import torch
from calls import each_call
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import sm12x_gemm
from sm12x_gemm import testing

HUGE = 1 << 33  # past the limit of every size


class SmallAllocations(TorchDispatchMode):
    """Stops any operation that would allocate much, even where the system would grant the memory untouched."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.namespace == "aten" and not function.is_view:
            meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
            results = function(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            assert all(result.numel() < 1 << 28 for result in tree_leaves(results)), function
        return function(*args, **kwargs)


@each_call(testing.Sizes(n=128, k=256, few_rows=3, many_rows=18, keys=300))
def test_a_huge_dimension_of_any_input_is_refused_before_the_results_are_allocated(make, simulated):
    case = make(simulated)
    args, kwargs = case.arguments()
    kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    for tensor in [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]:
        for dim in range(tensor.dim()):
            huge = tensor.narrow(dim, 0, 1).expand(*tensor.shape[:dim], HUGE, *tensor.shape[dim + 1 :])
            changed = tree_map_only(
                torch.Tensor, lambda x, old=tensor, new=huge: new if x is old else x, (args, kwargs)
            )
            with SmallAllocations(), pytest.raises((ValueError, NotImplementedError), match=f"^{case.call}: "):
                getattr(sm12x_gemm, case.call)(*changed[0], **changed[1])
