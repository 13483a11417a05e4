"""A step of a few requests, as vLLM's own builders describe it to attention layers."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...seams import Seam
from . import throwaway

COMMON_METADATA = Seam("vllm.v1.attention.backend:CommonAttentionMetadata")
# Each of up to two requests has these pages, in no order. vLLM keeps page 0 empty.
PAGES, TABLE = 13, ((7, 2, 11, 4, 9, 6), (3, 12, 1, 8, 5, 10))


class Batch:
    """`requests` has, for each, the number of its tokens so far and of its new ones."""

    def __init__(self, config: Any, device: torch.device, *requests: tuple[int, int]) -> None:
        self.config, self.device, self.requests = config, device, requests
        # For each new token, its request and its position there.
        self.rows = [(request, old + new) for request, (old, count) in enumerate(requests) for new in range(count)]
        self.positions = torch.tensor([position for _, position in self.rows], device=device)

    def slots(self, request: int, positions: Iterable[int], page: int) -> Tensor:
        """Where these keys of a request lie, in a cache with `page` keys a page."""
        slots = [TABLE[request][position // page] * page + position % page for position in positions]
        return torch.tensor(slots, dtype=torch.int64, device=self.device)

    def metadata(self, name: str, layer: Any) -> tuple[Any, Tensor]:
        """What the builder of this layer's backend makes of the batch, and the slots of the new tokens."""
        spec, builder = layer.get_kv_cache_config(self.config).spec, layer.get_attn_backend().get_builder_cls()
        counts = [count for _, count in self.requests]
        slots = torch.cat([self.slots(request, [position], spec.block_size) for request, position in self.rows])
        with torch.device("cpu"):
            starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
            lengths = torch.tensor([sum(request) for request in self.requests], dtype=torch.int32)
            common = COMMON_METADATA.find()(
                query_start_loc=starts.to(self.device),
                query_start_loc_cpu=starts,
                seq_lens=lengths.to(self.device),
                seq_lens_cpu_upper_bound=lengths,
                num_reqs=len(counts),
                num_actual_tokens=sum(counts),
                max_query_len=max(counts),
                max_seq_len=int(lengths.max()),
                block_table_tensor=torch.tensor(TABLE[: len(counts)], dtype=torch.int32, device=self.device),
                slot_mapping=slots,
                positions=self.positions,
            )
            options = {"block_table_width": len(TABLE[0])} if builder.requires_block_table_width else {}
            return builder(spec, [name], self.config, self.device, **options).build(0, common), slots

    def forward_pass(self, layers: Mapping[str, Any]) -> AbstractContextManager[None]:
        """The state in which these layers, given by their names, run the batch."""
        built = {name: self.metadata(name, layer) for name, layer in layers.items()}
        metadata, slots = ({name: pair[part] for name, pair in built.items()} for part in range(2))
        return throwaway.forward_pass(self.config, metadata, num_tokens=len(self.rows), slot_mapping=slots)
