"""A model's sparse attention, top-k and hyper-connections, with the sizes that they have on one rank."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import torch

from ..base.gpus import Gpu
from ..core import survey
from ..ops.attention.calls import sparse_mla
from ..ops.attention.problem import DIMS, VALUE_DIM, AttentionProblem, Layout, stored_bytes
from ..ops.linear.calls import linear
from ..ops.mhc.problem import OUTPUTS, STREAMS, MhcProblem
from ..ops.topk.problem import TopkProblem
from .config import Config
from .layers import Layer, Parallel


def _fp8_keys(config: Config) -> tuple[Layout, int] | None:
    """The layout of the model's FP8 cache and the dimensions of a key, if the kernels take them."""
    if "o_lora_rank" in config:  # V4.1 too, whose own layout vLLM uses on other GPUs only
        return ("v4", VALUE_DIM) if config.size("head_dim", 0) == VALUE_DIM else None
    dim = VALUE_DIM + config.size("qk_rope_head_dim", 0)
    return ("v32", dim) if config.size("kv_lora_rank", 0) == VALUE_DIM and dim in DIMS else None


def _sparse_attention(config: Config, parallel: Parallel) -> Iterator[Layer]:
    yield Layer("indexer top-k", TopkProblem())
    if keys := _fp8_keys(config):
        heads, left_over = divmod(config.size("num_attention_heads"), parallel.tp)
        if left_over:
            raise ValueError(
                f"--tp {parallel.tp} does not divide num_attention_heads, which is "
                f"{config.size('num_attention_heads')} in {config.origin}"
            )
        # Clients also send bfloat16 keys: those of such a cache, or those that they unpack for a prefill.
        layouts: tuple[Layout, ...] = keys[0], "bf16"
        yield from (Layer("sparse attention", AttentionProblem(1, heads, layout, keys[1])) for layout in layouts)


def attention_layers(config: Config, parallel: Parallel) -> list[Layer]:
    """Nothing for a model that has neither an indexer nor hyper-connections, or has them in sizes with no kernel."""
    layers = list(_sparse_attention(config, parallel)) if "index_topk" in config else []
    if config.size("hc_mult", 0) == STREAMS:
        layers += [Layer("mHC", MhcProblem(1, config.size("hidden_size"), step)) for step in OUTPUTS]
    return [layer for layer in layers if not layer.problem.unmet_requirement()]


def call_absorbed(heads: int, query_dim: int, rope_dim: int, value_dim: int) -> None:
    """For a survey, the calls of a layer whose two absorbed products are this library's too."""
    meta = partial(torch.empty, dtype=torch.bfloat16, device="meta")
    q = linear(meta(1, heads, query_dim), meta(heads, VALUE_DIM, query_dim))
    cache = meta(1, 64, 1, stored_bytes("v32", VALUE_DIM + rope_dim), dtype=torch.uint8)
    numbers = meta(1, 1, dtype=torch.int32)
    for weight in (None, meta(heads, value_dim, VALUE_DIM)):
        sparse_mla(q, cache, numbers, numbers, numbers[0], 1.0, q_rope=meta(1, heads, rope_dim), value_weight=weight)


def absorbed_layers(config: Config, parallel: Parallel, gpu: Gpu) -> list[Layer]:
    """What vLLM's part `mla` needs for V3.2 and GLM-5. It leaves a layer whose sizes the calls refuse."""
    names = "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    if all(name in config for name in ("index_topk", *names)) and _fp8_keys(config) == ("v32", VALUE_DIM + 64):
        call = partial(call_absorbed, config.size("num_attention_heads") // parallel.tp, *map(config.size, names))
        with suppress(ValueError):
            return [Layer("absorbed attention", problem) for problem in survey.problems_of(call, gpu)]
    return []
