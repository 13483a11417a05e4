"""Inputs whose elements share memory. The simulator stops at any access outside a tensor's storage."""

from itertools import product
from types import SimpleNamespace

import torch
from calls import each_call, twin
from torch.utils._pytree import tree_map

import sm12x_gemm
from sm12x_gemm import testing

TINY = testing.Sizes(n=128, k=256, few_rows=3, many_rows=18, keys=300)


def with_stride(tensor, dim, stride):
    """The tensor's bytes with another stride along `dim`, in a storage that ends with the last element."""
    strides = [stride if each == dim else tensor.stride(each) for each in range(tensor.dim())]
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, strides)


def run_with(case, tensor, other):
    def call(*args, **kwargs):
        args, kwargs = tree_map(lambda x: other if x is tensor else x, (args, kwargs))
        return getattr(sm12x_gemm, case.call)(*args, **kwargs)

    fresh = twin(case)
    fresh.run(SimpleNamespace(**{case.call: call}))
    return fresh.outputs()


@each_call(TINY)
def test_an_input_whose_elements_share_memory_is_refused_or_read_as_its_values(make, simulated):
    case = make(simulated)
    case.run()
    for tensor in case.inputs():
        for dim, share in product([dim for dim, size in enumerate(tensor.shape) if size > 1], (0, 0.5)):
            view = with_stride(tensor, dim, int(tensor.stride(dim) * share))
            try:
                outputs = run_with(case, tensor, view)
            except ValueError as error:
                assert str(error).startswith(f"{case.call}: ") and "strides" in str(error)
                continue
            copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(view)
            assert all(map(testing.same_bits, outputs, run_with(case, tensor, copy))), (tensor.shape, view.stride())
