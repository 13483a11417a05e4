"""Neighbouring layers of a model that run as one call of `linear`. Each layer is still right when called by itself."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from ...base.formats import FEW_TOKENS
from ...ops.gemm.problem import MAX_M
from ...ops.linear.calls import linear
from ...ops.matmul.activation import Activation
from ...ops.matmul.norm import Norm
from ...weights.weight import Weight
from .linear_kernels import Kernel
from .model import LAYERS
from .opaque import Opaque

# Up to this many rows the delta net has a second stream for its small projection, which a fused norm would delay.
OVERLAPPED_ROWS = 256


@dataclass(frozen=True, slots=True)
class Product:
    """A layer that the part `linear` or `bf16_linear` has taken.

    Args:
        layer: vLLM's module.
        kernel: Ours, or None if the weight has 16 bits.
        described: Its Weight on the meta device.
        crossing: The rows beyond which our kernels quantise its tokens, or infinity.
    """

    layer: Any
    kernel: Kernel | None
    described: Weight
    crossing: float

    @property
    def most_rows(self) -> float:
        """Larger calls are vLLM's."""
        return (self.kernel.most_rows or inf) if self.kernel else FEW_TOKENS

    @property
    def quantize_input(self) -> Any:
        return self.kernel.quantize_input if self.kernel else False

    def weight(self, x: Tensor) -> Weight:
        """Tokens on the meta device are a survey's, which comes before the weight is loaded."""
        if x.is_meta:
            return self.described
        return self.kernel.weight(self.layer) if self.kernel else Weight(self.described.format, self.layer.weight)

    def bias(self, x: Tensor) -> Tensor | None:
        bias: Tensor | None = self.layer.bias
        return torch.empty_like(bias, device="meta") if bias is not None and x.is_meta else bias

    def __call__(self, x: Tensor, **stages: Any) -> Tensor:
        result: Tensor = linear(x, self.weight(x), bias=self.bias(x), quantize_input=self.quantize_input, **stages)
        return result


class Readers:
    """What reads one input, and can be run ahead, in the call that norms it. The results wait for that very tensor."""

    first: Product
    ahead: tuple[Tensor, dict[Any, Tensor]] | None = None
    is_overlapped = False

    def takes_norm(self, rows: int) -> bool:
        return rows <= self.first.most_rows and not (self.is_overlapped and FEW_TOKENS < rows <= OVERLAPPED_ROWS)

    def results(self, x: Tensor, rows: int, norm: Norm | None) -> dict[Any, Tensor]:
        """By the layers that give them."""
        raise NotImplementedError

    def survey(self, x: Tensor, norm: Norm | None) -> None:
        """Makes each call that `results` and what follows it may make."""
        raise NotImplementedError

    def collect(self, layer: Any, x: Any) -> Tensor | None:
        if self.ahead is None or self.ahead[0] is not x:
            return None
        result = self.ahead[1].pop(layer, None)
        self.ahead = self.ahead if self.ahead[1] else None
        return result


def is_eager_matrix(x: Any) -> bool:
    """Tokens that vLLM has quantised for its own kernel are no tensor."""
    return not torch.compiler.is_compiling() and isinstance(x, Tensor) and x.dim() == 2


class Projections(Readers):
    """Layers that the model calls on the same tokens. A call of the first runs all, if the tokens are few.

    `wants_all` is asked at each call, and is False while the model would call only the first.
    """

    def __init__(self, products: Sequence[Product], wants_all: Callable[[], bool] = lambda: True) -> None:
        self.products, self.first, self.wants_all = products, products[0], wants_all

    def results(self, x: Tensor, rows: int, norm: Norm | None) -> dict[Any, Tensor]:
        return self.run(x, self.products if rows <= FEW_TOKENS and self.wants_all() else [self.first], norm)

    def survey(self, x: Tensor, norm: Norm | None) -> None:
        self.run(x, self.products, norm)
        if norm:
            self.run(x, [self.first], norm)

    @staticmethod
    def run(x: Tensor, products: Sequence[Product], norm: Norm | None) -> dict[Any, Tensor]:
        weights, biases = [each.weight(x) for each in products], [each.bias(x) for each in products]
        results = linear(x, weights, bias=biases, quantize_input=[each.quantize_input for each in products], norm=norm)
        return {each.layer: result for each, result in zip(products, results, strict=True)}

    def _forward(self, layer: Any, theirs: Callable[[Any], Any], x: Any) -> Any:
        if not is_eager_matrix(x):
            return theirs(x)
        result = self.collect(layer, x)
        can_join = layer is self.first.layer and len(self.products) > 1 and len(x) <= FEW_TOKENS
        if result is None and can_join and self.wants_all():
            self.ahead = x, self.run(x, self.products, None)
            result = self.collect(layer, x)
        return theirs(x) if result is None else (result, None)

    def attach(self) -> None:
        for each in self.products:
            each.layer.forward = partial(self._forward, each.layer, each.layer.forward)


class Mlp(Readers):
    """The gate runs in the first product's launch, or else in the one that quantises the second product's tokens."""

    def __init__(
        self, module: Any, gate_up: Product, down: Product, act: Any, activation: Activation, limit: float | None
    ) -> None:
        self.module, self.first, self.down, self.act = module, gate_up, down, act
        self.activation, self.limit = activation, limit
        self.width = down.layer.input_size_per_partition

    def _gates_late(self, rows: int) -> bool:
        return rows > max(self.first.crossing, self.down.crossing)

    def results(self, x: Tensor, rows: int, norm: Norm | None) -> dict[Any, Tensor]:
        gate = {} if self._gates_late(rows) else {"activation": self.activation, "swiglu_limit": self.limit}
        return {self.first.layer: self.first(x, norm=norm, **gate)}

    def finish(self, hidden: Tensor) -> Tensor:
        """For the first product's result, gated or not."""
        if hidden.shape[-1] > self.width:
            return self.down(hidden, input_activation=self.activation, swiglu_limit=self.limit)
        result: Tensor = self.down.layer.quant_method.apply(self.down.layer, hidden)
        return result

    def survey(self, x: Tensor, norm: Norm | None) -> None:
        for rows in (1, MAX_M):
            hidden = self.results(x, rows, norm)[self.first.layer]
            if self._gates_late(rows):
                self.finish(hidden)

    def _this_ranks(self, x: Any, bias: None) -> Tensor:
        gate_up, down = self.first.layer, self.down.layer
        if (hidden := self.collect(gate_up, x)) is not None:
            return self.finish(hidden)
        if isinstance(x, Tensor) and (rows := x.shape[:-1].numel()) <= self.first.most_rows:
            return self.finish(self.results(x, rows, None)[gate_up])
        gated = self.gate_for(self.act, gate_up.quant_method.apply(gate_up, x), down)
        result: Tensor = down.quant_method.apply(down, gated)
        return result

    def _forward(self, x: Any) -> Tensor:
        down = self.down.layer
        is_deep = isinstance(x, Tensor) and x.dim() != 2
        result = self.this_ranks(x.reshape(-1, x.shape[-1])).view(x.shape) if is_deep else self.this_ranks(x)
        if down.reduce_results and down.tp_size > 1:
            result = self.linears.tensor_model_parallel_all_reduce(result)
        if (expert_gate := getattr(self.module, "expert_gate", None)) is not None:
            result = torch.sigmoid(expert_gate(x)[0]) * result
        return result

    def attach(self) -> None:
        self.linears = importlib.import_module(f"{LAYERS}.linear")
        self.gate_for = importlib.import_module(f"{LAYERS}.fusion.fused_act_quant").maybe_fused_act_quant
        self.this_ranks = Opaque(self._this_ranks, self.down.layer.output_size)  # type: ignore[arg-type]
        # Inductor cannot see into our operator, so there the gate's PyTorch form would stay several kernels.
        self.act._forward_method = self.act.forward_cuda
        self.module.forward, self.module.sm12x_mlp = self._forward, self


class NormBefore:
    """A norm that runs in the call of what reads its result. `offset` is added to its weight."""

    def __init__(self, module: Any, offset: float, readers: Readers) -> None:
        self.module, self.offset, self.readers = module, offset, readers

    def stage(self, x: Tensor, residual: Tensor | None) -> Norm:
        """Every block reads the old residual, so the new one cannot take its place, as it does in vLLM."""
        weight, total = self.module.weight.data, None if residual is None else torch.empty_like(x)
        return Norm(
            torch.empty_like(weight, device="meta") if x.is_meta else weight,
            self.module.variance_epsilon,
            offset=self.offset,
            residual=residual,
            residual_out=total,
            out=torch.empty_like(x),
        )

    def _forward(self, theirs: Callable[..., Any], x: Tensor, residual: Tensor | None = None) -> Any:
        readers = self.readers
        if not is_eager_matrix(x) or not readers.takes_norm(len(x)):
            return theirs(x, residual)
        norm = self.stage(x, residual)
        assert norm.out is not None
        readers.ahead = norm.out, readers.results(x, len(x), norm)
        return norm.out if residual is None else (norm.out, norm.residual_out)

    def attach(self) -> None:
        self.module.forward = partial(self._forward, self.module.forward)
