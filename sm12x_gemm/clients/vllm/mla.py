"""V3.2's and GLM-5's attention from the indexer's top-k to `o_proj`, in three launches where vLLM has six.

vLLM is told not to absorb the query, as it is before a dense prefill. The query then arrives here as projected, and
the attention's result is left unmade until vLLM multiplies it by its value weight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...base.environment import environment
from ...ops.attention.calls import sparse_mla
from ...ops.linear.calls import linear
from ...prewarm.attention import call_absorbed
from .. import kernels, seams
from ..parts import Part, Trial, first
from ..seams import ChangedSeamError, Seam
from . import attention, flashmla
from .model import Model
from .trials import attention as trial

LAYER = Seam("vllm.models.deepseek_v32.attention:DeepseekV32Attention")
READ = (
    Seam(f"{LAYER.target}.forward", sources=("a5373face78c",)),
    Seam(f"{LAYER.target}._sparse_indexer_and_attn", sources=("476cddb51322",)),
    Seam(f"{LAYER.target}._forward_sparse_mqa", sources=("f304a2bac091",)),
)
READ_ON_SM12X = Seam(f"{attention.V32.target}.forward_mqa", sources=("63cdd2cacc15",))
READ_ON_HOPPER = Seam(f"{flashmla.IMPL.target}.forward_mqa", sources=("4b52fc1c3fa7",))
# Up to here the two products beat cuBLAS's in an engine on an H100.
MOST_ROWS = 16


def _attend(impl: Any, q: tuple[Tensor, Tensor], cache: Tensor, metadata: Any, **more: Any) -> Tensor:
    rows = len(q[0])
    chosen, requests = impl.topk_indices_buffer[:rows], metadata.req_id_per_token[:rows]
    return sparse_mla(q[0], cache[:, :, None], chosen, metadata.block_table, requests, impl.scale, q_rope=q[1], **more)


@dataclass(frozen=True, slots=True)
class _Unmade:
    """Stands for the attention's result on its way to `torch.bmm(result, W_UV, out=...)`, and runs in that call."""

    run: Callable[..., Tensor]

    def view(self, *shape: int) -> "_Unmade":
        return self

    def transpose(self, *dims: int) -> "_Unmade":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return arguments[0].run(out=options["out"].transpose(0, 1)) if function is torch.bmm else NotImplemented


class _Fused:
    """What takes the place of a layer's attention, and follows its loading."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.copies = layer, dict[str, Tensor]()
        self.their_loading, self.their_attention = layer.process_weights_after_loading, layer._forward_sparse_mqa

    def finish_loading(self) -> None:
        """vLLM makes both weights as views of one tensor, so one has its rows across memory, and is copied.

        It makes them anew at each reload. The copy then stays where CUDA graphs expect it.
        """
        self.their_loading()
        for name in ("W_UK_T", "W_UV"):
            weight = getattr(self.layer, name).detach().mT
            if name in self.copies:
                self.copies[name].copy_(weight)
            elif weight.stride(2) != 1:
                self.copies[name] = weight.contiguous()

    def _weight(self, name: str) -> Tensor:
        return self.copies[name] if name in self.copies else getattr(self.layer, name).mT

    def attend(self, query: tuple[Tensor, Tensor], cache: Tensor, metadata: Any) -> Any:
        (q, rope), layer = query, self.layer
        # A choice by the number of rows would make a row's bits depend on its batch.
        is_few = len(q) <= MOST_ROWS and not environment().batch_invariant
        q = linear(q, self._weight("W_UK_T")) if is_few else torch.bmm(q.transpose(0, 1), layer.W_UK_T).transpose(0, 1)
        # From 32 heads, vLLM's FlashMLA backend has a kernel of its own for prefills.
        is_ours = getattr(metadata, "fp8_use_mixed_batch", True) or metadata.num_decode_tokens >= len(q)
        if not is_ours or metadata.shardq is not None or cache.shape[1] != metadata.block_size:
            return self.their_attention((q, rope), cache, metadata)
        run = partial(_attend, layer.impl, (q, rope), cache, metadata)
        return _Unmade(partial(run, value_weight=self._weight("W_UV"))) if is_few else run()


def _layers(model: Model) -> dict[str, Any]:
    """Those whose attention is this library's already."""
    found = {name: each for name, each in model.modules.items() if LAYER.is_class_of(each)}
    return {name: each for name, each in found.items() if attention.has_taken(each) or flashmla.has_taken(each)}


def _why_not(model: Model, layer: Any) -> str | None:
    try:
        seams.require(*READ, READ_ON_HOPPER if flashmla.has_taken(layer) else READ_ON_SM12X)
    except ChangedSeamError:
        return "this vLLM's code around the attention has not been read"
    sizes = layer.num_local_heads, layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.v_head_dim
    return (
        model.why_unread
        or model.why_weights_stay
        or first({"sparse_mla_shard_q_mode is fuse_sp": layer.use_sp_shardq, "the query is FP8": layer._fp8_query})
        or kernels.load_call(partial(call_absorbed, *sizes))
    )


def _take(model: Model, layer: Any) -> None:
    fused = _Fused(layer)
    seams.replace(
        layer,
        _should_prepare_mqa_query=lambda metadata, graph_mode: False,
        _forward_sparse_mqa=fused.attend,
        process_weights_after_loading=fused.finish_loading,
    )


def _trial(model: Model, layer: Any) -> Trial:
    """The code that was read settles the products. This shows what vLLM's block table and request ids mean."""

    def take(tiny: Any) -> None:
        impl = tiny.impl
        seams.replace(impl, forward_mqa=lambda q, cache, metadata, _: (_attend(impl, q, cache, metadata), None))

    def run() -> list[tuple[Tensor, Tensor]]:
        with seams.hooked(*attention.PROBES):
            return trial.run_v32(model, layer.get_attn_backend(), take)

    return Trial(LAYER, run)


PART = Part("mla", _layers, _why_not, _take, trial=_trial)
