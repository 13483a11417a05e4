"""Cuts a model's configuration down to a few layers, or to one tensor-parallel rank's share of each."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ....base.integers import ceil_div
from ....prewarm import config

Fields = dict[str, Any]

# Counts of layers at the start that are unlike the rest, and are therefore passed over.
UNUSUAL_LAYERS = "first_k_dense_replace", "num_hash_layers"
HEADS = "num_attention_heads", "linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads"
# Where there are more ranks than these, each rank has a copy of one.
COPIED = "num_key_value_heads", "num_global_key_value_heads", "n_groups", "o_groups"
WIDTHS = re.compile(r"(moe_)?(shared_expert_)?intermediate_size|vocab_size")
WIDTH_STEP = 32
TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id"
_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d+")


def _renumbered(value: Any, kept: range) -> Any:
    """A quantisation's settings, with each layer that is kept under its new number, and the others left out."""

    def is_kept(name: object) -> bool:
        number = _LAYER_NUMBER.search(name) if isinstance(name, str) else None
        return number is None or int(number[0]) in kept

    if isinstance(value, dict):
        return {_renumbered(name, kept): _renumbered(each, kept) for name, each in value.items() if is_kept(name)}
    if isinstance(value, list):
        return [_renumbered(each, kept) for each in value if is_kept(each)]
    if isinstance(value, str):
        return _LAYER_NUMBER.sub(lambda number: str(int(number[0]) - kept.start), value)
    return value


def _keep_layers(text: Fields, count: int) -> range:
    total, first = text["num_hidden_layers"], max(text.get(name) or 0 for name in UNUSUAL_LAYERS)
    if count > total - first:
        after = f" after its first {first}, which are unlike the rest" if first else ""
        raise ValueError(f"--layers is {count}, but the model has {total - first}{after}")
    kept = range(first, first + count)
    for name, value in text.items():
        if name.endswith(("_layer_ids", "_only_layers")) and value:
            text[name] = [layer - first for layer in value if layer in kept]
        elif name == "indexer_types" and value:  # a layer may share the indexer of one before it
            text[name] = value[:count]
        elif re.search("_(types?|type_list|ratios|pattern|freq)$", name) and name != "model_type":
            is_by_layer = isinstance(value, list) or name.endswith("pattern")
            text[name] = value[first : first + count] if is_by_layer and len(value or ()) >= total else value
    text.update({name: 0 for name in UNUSUAL_LAYERS if name in text}, num_hidden_layers=count)
    return kept


def _keep_share(text: Fields, ranks: int) -> None:
    if text.get("head_dim") is None and "kv_lora_rank" not in text and "num_attention_heads" in text:
        text["head_dim"] = text["hidden_size"] // text["num_attention_heads"]
    for name, value in text.items():
        if not isinstance(value, int):
            continue
        if name in HEADS and value % ranks:
            raise ValueError(f"--share is {ranks}, which does not divide the model's {name} of {value}")
        if name in HEADS + COPIED:
            text[name] = max(1, value // ranks)
        elif WIDTHS.fullmatch(name):
            text[name] = ceil_div(value, ranks * WIDTH_STEP) * WIDTH_STEP
    text.update({name: 0 for name in TOKEN_IDS if name in text})  # they may lie past the vocabulary now


def reduced(fields: Fields, quantisation: Fields | None, layers: int | None, ranks: int) -> dict[str, Fields]:
    """The smaller model's files by name, from the fields of config.json and of ModelOpt's file beside it."""
    fields = json.loads(json.dumps(fields))
    fields.pop("auto_map", None)  # it names files that are not copied
    text = fields.get("text_config") or fields
    if missing := [name for name in ("num_hidden_layers", "hidden_size") if not isinstance(text.get(name), int)]:
        raise ValueError(f"the model cannot be cut down, as its configuration has no {missing[0]}")
    if layers:
        kept = _keep_layers(text, layers)
        quantisation = _renumbered(quantisation, kept)
        for holder in [fields] if text is fields else [fields, text]:
            if "quantization_config" in holder:
                holder["quantization_config"] = _renumbered(holder["quantization_config"], kept)
    if ranks > 1:
        _keep_share(text, ranks)
    return {"config.json": fields} | ({config.QUANTISATION_FILE: quantisation} if quantisation else {})


@contextmanager
def reduced_model(model: str, layers: int | None, ranks: int) -> Iterator[str]:
    """A temporary folder for vLLM."""
    path = config.locate(model)
    beside = config.quantisation_file(path)
    files = reduced(config.read(path).fields, config.read(beside).fields if beside else None, layers, ranks)
    with TemporaryDirectory(prefix="sm12x-gemm-") as folder:
        for name, fields in files.items():
            Path(folder, name).write_text(json.dumps(fields))
        yield folder
