"""A model's layers as `check` lists them: a row for each kind."""

import re
from collections import defaultdict
from dataclasses import replace

from ....base.formats import FEW_TOKENS
from .. import experts, linear
from ..linear_kernels import kernel_of
from ..token_bytes import NO_PART, Read
from . import Kind

MINOR_SHARE = 0.002  # kinds below this share of the bytes that no part is offered, such as norms, make one row


def _format(read: Read) -> str:
    if read.role == "experts":
        return experts.format_name(read.module)
    if read.role == "other":
        largest = max(read.module.parameters(recurse=False), key=lambda each: each.nbytes)
        return str(largest.dtype).removeprefix("torch.").replace("bfloat16", "bf16").replace("float16", "fp16")
    return linear.format_name(read.module)


def _name(read: Read) -> str:
    """What follows the layer's number. A decoder layer's own parameters are those of its hyper-connections."""
    if read.role == "head":
        return "lm_head"
    return re.sub(r"^(.*\.)?\d+(\.|$)|\.routed_experts$", "", read.name) or "hyper-connections"


def _most_rows(read: Read) -> int | None:
    kernel = kernel_of(read.module) if read.role in ("linear", "head") else None
    if read.verdict == ("bf16_linear", None):
        return FEW_TOKENS
    return kernel.most_rows if kernel else None


def kinds(reads: list[Read]) -> list[Kind]:
    """The largest first."""
    sizes = defaultdict(list)
    for read in reads:
        sizes[Kind(_name(read), _format(read), 0, 0, *read.verdict, _most_rows(read))].append(read.size)
    least = MINOR_SHARE * sum(read.size for read in reads)
    merged: dict[Kind, list[int]] = defaultdict(list)
    for kind, each in sizes.items():
        is_minor = kind.part is NO_PART.part and sum(each) < least
        merged[replace(kind, name="other parameters", format="") if is_minor else kind] += each
    found = (replace(kind, count=len(each), weight_bytes=sum(each)) for kind, each in merged.items())
    return sorted(found, key=lambda kind: -kind.weight_bytes)
