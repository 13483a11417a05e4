"""Hides a choice by the number of rows from `torch.compile`, as vLLM runs one graph for every number of rows."""

from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_calls: WeakValueDictionary[int, "Opaque"] = WeakValueDictionary()


@torch.library.custom_op("sm12x_gemm::vllm_opaque", mutates_args=())
def _operator(x: Tensor, bias: Tensor | None, key: Tensor, n: int) -> Tensor:
    return _calls[key.data_ptr()].run(x, bias)


_operator.register_fake(lambda x, bias, key, n: x.new_empty((*x.shape[:-1], n)))


class Opaque:
    """Calls `run(x, bias)`, which must give a new contiguous tensor of x's type with `n` columns.

    In a graph it goes by the address of a tensor, since a name there would make each layer's piece compile anew.
    """

    def __init__(self, run: Callable[[Tensor, Tensor | None], Tensor], n: int) -> None:
        self.run, self.n, self.key = run, n, torch.empty(1)
        _calls[self.key.data_ptr()] = self

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        result: Tensor = _operator(x, bias, self.key, self.n) if torch.compiler.is_compiling() else self.run(x, bias)
        return result
