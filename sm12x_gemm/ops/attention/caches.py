"""Checks a cache with its indices and lengths, and describes them to the kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...base.encoding import FP8
from ...core.arguments import Arguments, byte_strides
from .problem import KEY_FORMATS, MAX_SLOTS, MAX_WIDTH, Layout

_FP8_TYPES = (torch.uint8, torch.int8, FP8)


class Names(NamedTuple):
    """What a call names one cache's arguments."""

    keys: str
    indices: str
    lengths: str = ""  # a call may have none


@dataclass(frozen=True, slots=True)
class Cache:
    layout: Layout
    alignment: int
    width: int
    fields: dict[str, Any]


NO_CACHE: dict[str, Any] = {
    **dict.fromkeys(("pages", "indices", "lengths")),
    **dict.fromkeys(("page_stride", "row_stride", "indices_request", "indices_query", "lengths_stride"), 0),
    **dict.fromkeys(("slots", "page_rows", "page_multiplier", "page_shift", "width"), 0),
}
NO_TABLE: dict[str, Any] = {
    **dict.fromkeys(("pages", "requests")),
    **dict.fromkeys(("pages_stride", "requests_stride", "height", "width"), 0),
}


def _layout(arguments: Arguments, name: str, dim: int, kv_format: str | None) -> Layout:
    keys = arguments.tensors[name]
    if keys.dtype == torch.bfloat16:
        arguments.shape(name, (*keys.shape[:-2], 1, dim), f"(one key head, and q's {dim} dimensions)")
        return "bf16"
    size = keys.shape[-1]
    fitting = [each for each, known in KEY_FORMATS.items() if known.bytes == size]
    if not fitting:
        raise NotImplementedError(
            f"{arguments.call}: {name} has {size} bytes a key, a layout that is not supported. It must have 656 "
            "(DeepSeek V3.2, GLM-5), 584 (DeepSeek V4) or 528 (GLM-5.3-Flash, DeepSeek V4.1), or be bfloat16."
        )
    choices = " or ".join(f'"{each}"' for each in fitting)
    if kv_format is None and len(fitting) > 1:
        raise NotImplementedError(
            f"{arguments.call}: {name} has {size} bytes a key, as two layouts have, so kv_format must be {choices}."
        )
    if kv_format not in (None, *fitting):
        raise arguments.error(f"kv_format is {kv_format!r}, but must be {choices} for the {size}-byte keys of {name}.")
    layout, key_dim, _ = KEY_FORMATS[kv_format or fitting[0]]
    arguments.shape(name, (*keys.shape[:2], 1, size), "(one key head)")
    if dim != key_dim:
        raise arguments.error(f"q has {dim} dimensions, but must have {key_dim} for the {size}-byte keys of {name}.")
    return layout


def checked_cache(
    arguments: Arguments, names: Names, paged: bool, rows: tuple[int, ...], dim: int, kv_format: str | None = None
) -> Cache:
    """A cache that is not `paged` is bfloat16 [slots, 1, dim]. `rows` is the shape of the indices but for K."""
    keys = arguments.tensor(
        names.keys, (*_FP8_TYPES, torch.bfloat16) if paged else (torch.bfloat16,), 4 if paged else 3
    )
    layout = _layout(arguments, names.keys, dim, kv_format)
    arguments.rows_contiguous(names.keys)
    page_rows, (page_stride, row_stride, *_) = keys.shape[1], byte_strides(keys)
    arguments.limit(f"the number of slots in {names.keys}", len(keys) * page_rows, MAX_SLOTS)
    if layout == "v4":
        # A page's scales lie behind all its keys, so its rows cannot be spread out or broadcast.
        if page_rows > 1 and row_stride != 584 and keys.numel():
            raise arguments.error(f"{names.keys} has strides {keys.stride()}, but each page must be contiguous.")
        row_stride = 576
    misalignment = (keys.data_ptr() | page_stride | row_stride) % 16 if keys.numel() else 0
    if misalignment % 8:
        raise arguments.error(
            f"{names.keys} has strides {keys.stride()} and starts {keys.data_ptr() % 8} bytes past an 8-byte boundary, "
            "but its pages and keys must be aligned to 8 bytes."
        )

    indices = arguments.tensor(names.indices, [torch.int32], len(rows) + 1)
    width = indices.shape[-1]
    arguments.shape(names.indices, (*rows, width), "(a list for each row of q)")
    arguments.rows_contiguous(names.indices)
    arguments.limit(f"the width of {names.indices}", width, MAX_WIDTH)
    lengths = arguments.tensors.get(names.lengths)
    if lengths is not None:
        arguments.tensor(names.lengths, [torch.int32])
        arguments.shape(names.lengths, rows[:1], "(one for each entry of q's first dimension)")

    # With this shift, the rounded-up reciprocal divides every slot below 2^31 exactly.
    shift = 31 + max(0, page_rows - 1).bit_length()
    fields = {
        "pages": names.keys,
        "indices": names.indices,
        "lengths": None if lengths is None else names.lengths,
        "page_stride": page_stride,
        "row_stride": row_stride,
        "indices_request": indices.stride(0),
        "indices_query": indices.stride(-2),
        "lengths_stride": 0 if lengths is None else lengths.stride(0),
        "slots": len(keys) * page_rows,
        "page_rows": page_rows,
        "page_multiplier": -(-(1 << shift) // max(1, page_rows)),
        "page_shift": shift,
        "width": width,
    }
    return Cache(layout, 8 if misalignment else 16, width, fields)


def checked_table(arguments: Arguments, rows: int) -> dict[str, Any]:
    table, requests = arguments.tensor("block_table", [torch.int32], 2), arguments.tensor("request_ids", [torch.int32])
    arguments.rows_contiguous("block_table")
    arguments.limit("the longer side of block_table", max(table.shape), MAX_SLOTS)
    arguments.shape("request_ids", (rows,), "(one for each row of q)")
    return {
        "pages": "block_table",
        "requests": "request_ids",
        "pages_stride": table.stride(0),
        "requests_stride": requests.stride(0),
        "height": table.shape[0],
        "width": table.shape[1],
    }
