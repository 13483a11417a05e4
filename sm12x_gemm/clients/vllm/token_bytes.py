"""The bytes of weights that one decode token reads on this rank, and which of them this library's kernels read."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ..parts import Adoption, Verdict
from . import experts, linear
from .bf16_linear import EMBEDDING, HEAD
from .model import Model, capability

DEEP_GEMM_CALLS = Verdict("DeepGEMM's calls", None)
NO_PART = Verdict(None, "no part runs such a layer")
ABSORBED = Verdict(None, "a decode step multiplies by a 16-bit copy of it, with torch.bmm")

Role = Literal["linear", "experts", "head", "absorbed", "other"]


@dataclass(frozen=True, slots=True)
class Read:
    """One module's own parameters."""

    name: str
    module: Any
    role: Role
    size: int  # the bytes that a token reads, on average
    verdict: Verdict


def _heads(model: Model) -> list[Any]:
    """Some models with a tied head have no module for it, and multiply by their embeddings."""
    if heads := model.layers_of(HEAD):
        return list(heads.values())
    makes_logits = model.model_config.runner_type == "generate" and model.is_last_stage
    tables = [each for name, each in model.layers_of(EMBEDDING).items() if name.endswith("embed_tokens")]
    return tables if model.is_tied and makes_logits else []


def _calls_deep_gemm(layer: Any) -> bool:
    """Whether the kernel that vLLM has chosen for a layer calls `deep_gemm`, which is this library."""
    method = getattr(layer, "quant_method", None)
    kinds = [type(getattr(method, name, None)) for name in ("fp8_linear", "kernel")]
    return any(
        kind.__name__.startswith("DeepGemm") for kind in (*kinds, getattr(method, "experts_cls", None) or object)
    )


def _is_linear(module: Any) -> bool:
    return hasattr(module, "output_partition_sizes") and hasattr(module, "quant_method")


def _own_bytes(module: Any) -> int:
    """Tables of wide integers outside a quantised layer are looked up by token, and so are hardly read."""
    if _is_linear(module):
        return linear.stored_bytes(module)
    own = module.parameters(recurse=False)
    return sum(each.nbytes for each in own if each.is_floating_point() or each.element_size() == 1)


def _expert_bytes(layer: Any) -> int:
    """With expert parallelism a rank holds fewer experts, each of which is chosen as often."""
    weights = {name: each for name, each in layer.named_parameters(recurse=False) if name.startswith(("w13_", "w2_"))}
    if scheme := experts.scheme_after_loading(layer):
        held = (weights["w13_weight"].numel() + weights["w2_weight"].numel()) * scheme.bytes_per_value
    else:
        # GPTQ's symmetric experts have zero points, and biases whether or not the model has any.
        idle = ("g_idx", "sort_indices", *["qzeros"] * ("GPTQ" in experts.format_name(layer)))
        idle += ("bias",) * (not layer.moe_config.has_bias)
        held = sum(each.nbytes for name, each in weights.items() if not name.endswith(idle))
    return int(held * layer.top_k / layer.moe_config.num_experts)


def _as_built(model: Model, adoption: Adoption) -> Iterator[Read]:
    heads, routed = _heads(model), experts.EXPERTS.find()
    sizes = {module: _own_bytes(module) for module in model.modules.values()}
    for indexer in [module for module in sizes if hasattr(module, "wk_weights_proj")]:
        # Two layers hold the parameters, and a third multiplies by a tensor that has both.
        sizes.update(dict.fromkeys((getattr(indexer, name, None) for name in ("wk", "weights_proj")), 0))
        sizes[indexer.wk_weights_proj] = indexer.wk_weights_proj.weight.nbytes
    for name, module in model.modules.items():
        # The first part that took it, or else the first that it was offered to.
        verdict = min(adoption.verdicts.get(module, [NO_PART]), key=lambda each: bool(each.reason))
        size = sizes[module]
        if verdict.reason and _calls_deep_gemm(module):
            verdict = DEEP_GEMM_CALLS
        if isinstance(module, routed):
            yield Read(name, module, "experts", _expert_bytes(module), verdict)
        elif module in heads:
            yield Read(name, module, "head", size, verdict)
        elif size and not any("Embedding" in kind.__name__ for kind in type(module).__mro__):
            yield Read(name, module, "linear" if _is_linear(module) else "other", size, verdict)


def reads(model: Model, adoption: Adoption) -> list[Read]:
    """For a model that is built and has yet to load its weights. Of an embedding a token reads one row: nothing."""
    absorbed = {
        module.kv_b_proj: adoption.verdicts.get(module, [])
        for module in model.modules.values()
        if hasattr(module, "kv_b_proj") and hasattr(module, "impl")
    }

    def as_decoded(read: Read) -> Read:
        layer = read.module
        # vLLM keeps DeepSeek V4.1's grouped weight in MXFP8 only on SM100.
        is_grouped = getattr(layer, "is_bmm", False) and linear.format_name(layer) == "MXFP8"
        if layer not in absorbed and not (is_grouped and read.verdict.reason and capability()[0] != 10):
            return read
        verdict = next((each for each in absorbed.get(layer, ()) if each.part == "mla"), ABSORBED)
        verdict = read.verdict if is_grouped and read.verdict.part else verdict
        return Read(read.name, layer, "absorbed", 2 * layer.input_size * layer.output_size_per_partition, verdict)

    return [as_decoded(read) for read in _as_built(model, adoption)]


def share_taken(model: Model, adoption: Adoption) -> float:
    found = reads(model, adoption)
    return sum(read.size for read in found if not read.verdict.reason) / max(1, sum(read.size for read in found))
