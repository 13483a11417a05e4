"""The trials of sparse attention. vLLM writes the keys, describes the batch and finds the keys' places."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....core import runtime
from ....ops.attention.problem import VALUE_DIM, stored_bytes
from ....reference.attention import softmax_of_row
from ...seams import ChangedSeamError, Seam
from ..model import LAYERS, Model
from . import throwaway
from .batch import PAGES, Batch

MLA = Seam(f"{LAYERS}.attention.mla_attention:MLAAttention")
COLUMN_LINEAR = Seam(f"{LAYERS}.linear:ColumnParallelLinear")
# The tokens in a page of each model's cache, and the most by which vLLM pads a page.
V32_PAGE, V4_PAGE, V41_PAGE, PADDING = 64, 256, 64, 576
V4_LAYERS = 4  # the first few have every kind of compression


def _keys(draws: throwaway.Draws, count: int, dim: int) -> Tensor:
    """Quarters up to 7/4, which FP8 holds exactly under any power of two."""
    return ((draws.normal(count, dim) * 4).round().clamp(-7, 7) / 4).bfloat16()


def _attended(q: Tensor, keys: Tensor, scale: float, sink: Tensor | None = None) -> Tensor:
    return softmax_of_row(q, keys.double(), scale, sink)[0] @ keys[:, :VALUE_DIM].double()


def _bind_cache(config: Any, layer: Any, rows: int, key_bytes: int) -> None:
    """Gives `layer` pages of the size that it asks for."""
    page_bytes = layer.get_kv_cache_config(config).spec.page_size_bytes
    if not 0 <= page_bytes - rows * key_bytes < PADDING:
        raise ChangedSeamError(f"a page of {rows} keys has {page_bytes} bytes, but {rows * key_bytes} were expected")
    memory = torch.zeros((PAGES, page_bytes), dtype=torch.uint8, device=runtime.current_device())
    layer.bind_kv_cache(memory[:, : rows * key_bytes].view(PAGES, 1, rows, key_bytes))


def _chosen_keys(width: int) -> Tensor:
    """The buffer in which the indexer leaves its choices."""
    return torch.full((throwaway.MOST_TOKENS, width), -1, dtype=torch.int32, device=runtime.current_device())


def run_v32(
    model: Model, backend: type, take: Callable[[Any], None] = lambda layer: None
) -> list[tuple[Tensor, Tensor]]:
    """A decode step of V3.2's or GLM's attention on this backend. `take` moves the layer onto this library."""
    fields, draws, device = model.target_config.hf_text_config, throwaway.Draws(), runtime.current_device()
    heads = fields.num_attention_heads // model.config.parallel_config.tensor_parallel_size
    sizes = {name: getattr(fields, name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")}
    sizes |= {"q_lora_rank": fields.q_lora_rank, "kv_lora_rank": fields.kv_lora_rank}
    dim, name = fields.kv_lora_rank + fields.qk_rope_head_dim, "model.layers.0.self_attn.attn"
    cache_config = throwaway.changed(model.config.cache_config, block_size=V32_PAGE)
    with throwaway.configuration(model, model_config=model.target_config, cache_config=cache_config) as config:
        chosen = _chosen_keys(fields.index_topk)
        layer = MLA.find()(
            num_heads=heads,
            scale=dim**-0.5,
            kv_b_proj=COLUMN_LINEAR.find()(fields.kv_lora_rank, 128, bias=False, disable_tp=True),  # never called
            cache_config=cache_config,
            prefix=name,
            attn_backend=backend,
            use_sparse=True,
            topk_indices_buffer=chosen,
            **sizes,
        )
        take(layer)
        _bind_cache(config, layer, V32_PAGE, stored_bytes("v32", dim))
        batch, q, expected = Batch(config, device, (70, 1), (5, 1)), draws.normal(2, heads, dim).bfloat16(), []
        # Of each request's keys only these are written, and all but the first are chosen.
        for request, positions in enumerate(([1, 66, 3, 70, 40], [4, 5, 0, 2])):
            keys = _keys(draws, len(positions), dim)
            latent, rope = (each.contiguous() for each in keys.to(device).tensor_split([fields.kv_lora_rank], 1))
            slots = batch.slots(request, positions, V32_PAGE)
            layer.impl.do_kv_cache_update(
                latent, rope[:, None], layer.kv_cache, slots, layer.kv_cache_dtype, layer._k_scale
            )
            chosen[request, : len(positions) - 1] = chosen.new_tensor(positions[1:])
            expected.append(_attended(q[request], keys[1:], layer.scale))
        metadata, _ = batch.metadata(name, layer)
        with throwaway.forward_pass(config):
            parts = tuple(each.contiguous() for each in q.to(device).tensor_split([fields.kv_lora_rank], 2))
            result, _ = layer.impl.forward_mqa(parts, layer.kv_cache, metadata, layer)
    return [(result, torch.stack(expected))]


def _run_v4_layer(config: Any, layer: Any, draws: throwaway.Draws) -> tuple[Tensor, Tensor]:
    device, ratio, window = runtime.current_device(), layer.compress_ratio, layer.swa_cache_layer
    batch = Batch(config, device, (11, 1), (2, 2))  # one decodes and one prefills
    package, size = config.model_config.hf_text_config.model_type, {}
    write_keys = Seam(f"vllm.models.{package}.common.ops.cache_utils:quantize_and_insert_k_cache").find()
    if package == "deepseek_v41":
        size["bytes_per_token"] = layer.swa_bytes_per_token
    has_compressed, has_indexer = ratio > (package == "deepseek_v4"), layer.indexer is not None

    def write(owner: Any, rows: int, counts: list[int]) -> list[Tensor]:
        _bind_cache(config, owner, rows, size.get("bytes_per_token", stored_bytes("v4", VALUE_DIM)))
        keys = [_keys(draws, count, layer.head_dim) for count in counts]
        for request, each in enumerate(keys):
            if len(each):
                slots = batch.slots(request, range(len(each)), rows)
                write_keys(each.to(device), owner.kv_cache.flatten(1), slots, block_size=rows, **size)
        return keys

    lengths = [sum(request) for request in batch.requests]
    recent = write(window, window.block_size, lengths)
    page = config.cache_config.block_size
    compressed = write(layer, page // ratio, [length // ratio for length in lengths]) if has_compressed else None
    heads = layer.padded_heads
    q, sink, expected = draws.normal(len(batch.rows), heads, layer.head_dim).bfloat16(), draws.normal(heads) + 2, []
    layer.attn_sink.copy_(sink)
    for row, (request, position) in enumerate(batch.rows):
        keys = recent[request][: position + 1]
        if compressed is not None:
            # A layer's indexer chooses among the compressed keys, here every other one.
            earlier = list(range(0, (position + 1) // ratio, 2 if has_indexer else 1))
            layer.topk_indices_buffer[row, : len(earlier)] = layer.topk_indices_buffer.new_tensor(earlier)
            keys = torch.cat([keys, compressed[request][earlier]])
        expected.append(_attended(q[row], keys, layer.scale, sink))
    result = torch.empty_like(q, device=device)
    with batch.forward_pass({window.prefix: window} | ({layer.prefix: layer} if has_compressed else {})):
        layer.forward_mqa(q.to(device), None, batch.positions, result)
    return result, torch.stack(expected)


def run_v4(model: Model, kind: type) -> list[tuple[Tensor, Tensor]]:
    """A mixed step in each kind of V4's or V4.1's attention layers, with the model's heads but small projections."""
    fields = copy.deepcopy(model.target_config.hf_text_config)
    fields.update({"hidden_size": 256, "q_lora_rank": 128, "o_lora_rank": 128})
    is_v41 = fields.model_type == "deepseek_v41"
    # Of V4.1's layers with compressed keys, only a few own their cache.
    numbers = sorted({0, *fields.kv_source_layer_ids}) if is_v41 else range(min(V4_LAYERS, fields.num_hidden_layers))
    sections = {
        "model_config": throwaway.changed(model.target_config, hf_config=fields, hf_text_config=fields),
        "cache_config": throwaway.changed(model.config.cache_config, block_size=V41_PAGE if is_v41 else V4_PAGE),
        "quant_config": None,
    }
    with throwaway.configuration(model, **sections) as config:
        layers = [
            kind(config, prefix=f"model.layers.{number}.attn", topk_indices_buffer=_chosen_keys(fields.index_topk))
            for number in numbers
        ]
        draws = throwaway.Draws()
        return [
            _run_v4_layer(config, layer, draws) for layer in {each.compress_ratio: each for each in layers}.values()
        ]
