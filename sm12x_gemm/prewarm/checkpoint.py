"""What `linear` and `moe` need for all of a model's weights, each in the format that its checkpoint gives it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd
from typing import Literal

import torch

from ..base.formats import ScaleFormat
from ..base.gpus import Gpu
from ..base.integers import align, ceil_div
from ..ops.gemm.problem import GemmProblem
from ..ops.moe.problem import Activation
from ..weights.crossing import quantize_input_for
from ..weights.schemes import SCHEMES, Scheme
from . import trials
from .calls import in_every_scale_type, linear_problems, moe_problems
from .config import NotUnderstoodError
from .layers import Layer, Model
from .quantisation import BF16, FP8_ROWS, FP8_TENSOR, MXFP4, MXFP8, NVFP4

MAX_LAYERS = 1024  # whose formats are looked up
# The checkpoint's modules behind each layer of `Model`. Any other layer is self_attn.NAME or mlp.NAME.
MODULES = {
    "qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "fused_qkv_a_proj": ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"),
    "kv_a_proj": ("self_attn.kv_a_proj_with_mqa",),
    "fused_wqa_wkv": ("self_attn.wq_a", "self_attn.wkv"),
    "in_proj_qkvz": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    "in_proj_ba": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    "router": ("mlp.gate",),
    "out_proj": ("linear_attn.out_proj",),
    "experts": ("mlp.experts.0.down_proj",),
}


def _modules(name: str) -> tuple[str, ...]:
    if name in MODULES:
        return MODULES[name]
    if name == "lm_head" or name.startswith("mtp."):
        return (name,)
    path = name if name.startswith("mlp.") else f"mlp.{name}" if name.startswith("shared_") else f"self_attn.{name}"
    return tuple(dict.fromkeys(path.replace("gate_up_proj", part) for part in ("gate_proj", "up_proj")))


class Checkpoint:
    """`every_form` adds the other types of block scales, and both ways to treat the tokens."""

    def __init__(self, model: Model, every_form: bool, gpu: Gpu) -> None:
        self.gpu = gpu
        self.model, self.config, self.size, self.every_form = model, model.config, model.size, every_form
        self._met: set[Scheme] = set()
        is_half = (self.config.word("dtype") or self.config.word("torch_dtype")) == "float16"
        self.dtype = torch.float16 if is_half else torch.bfloat16

    def layers(self) -> list[Layer]:
        """Weights whose sizes the calls refuse are left out, as they need no kernel."""
        found = [*self._linear(), *self._unquantised(), *self._experts()]
        if self.model.quantisation.formats - self._met:
            raise NotUnderstoodError(self.config, "it has a quantised format for modules that are not known by name")
        return found

    def _places(self, module: str) -> list[str]:
        """The module's name in each layer that has it."""
        if module == "lm_head" or module.startswith("mtp."):
            return [module]
        first_sparse, kinds = self.size("first_k_dense_replace", 0), self.config.items("layer_types")
        count = max(self.size("num_hidden_layers", 1), first_sparse + 1, len(kinds))
        numbers = list(range(min(count + self.size("num_nextn_predict_layers", 0), MAX_LAYERS)))
        is_linear, is_dense = module.startswith("linear_attn"), module.count(".") == 1
        if not module.startswith("mlp."):
            numbers = [at for at in numbers if at >= len(kinds) or (kinds[at] == "linear_attention") == is_linear]
        elif first_sparse and self.model.expert_count:
            numbers = [at for at in numbers if (at < first_sparse) == is_dense]
        has_draft = self.size("mtp_num_hidden_layers", 0) and not is_linear
        return [f"layers.{at}.{module}" for at in numbers] + [f"mtp.layers.0.{module}"] * bool(has_draft)

    def _in_own_type(self, form: Scheme) -> Scheme:
        return SCHEMES["fp16"] if form == BF16 and self.dtype == torch.float16 else form.in_an_engine(self.dtype)

    def _forms(self, name: str) -> Iterator[Scheme]:
        quantisation, modules = self.model.quantisation, _modules(name)
        if name == "experts" and self.model.has_mlp_beside_experts:
            modules = ("experts.0.down_proj",)
        if name.startswith("in_proj_") and self.config.word("model_type") == "qwen3_next":
            modules = (f"linear_attn.{name}",)  # its checkpoints have these fused already
        named = [quantisation.of(place) for module in modules for place in self._places(module)]
        if name == "experts" and quantisation.experts:
            # A draft layer keeps the format that the checkpoint had before.
            named = [quantisation.experts, *named[-1:] * bool(self.size("num_nextn_predict_layers", 0))]
        for form in dict.fromkeys(named):
            if form is None:
                continue
            self._met.add(form)
            typed = in_every_scale_type(self._in_own_type(form))
            # DeepSeek V4 stores its powers of two as bytes, and V3.2 as float32.
            has_bytes = quantisation.is_ue8m0 and "o_lora_rank" in self.config
            yield from typed if self.every_form else typed[: 1 + has_bytes]
            if form == SCHEMES["fp8-32"] and quantisation.is_ue8m0 and name != "experts":
                yield MXFP8  # vLLM repeats DeepSeek V4.1's scales for each row
            if form == FP8_TENSOR and len(modules) > 1:
                yield FP8_ROWS  # each part that was fused keeps its own scale

    def _wishes(self, form: Scheme) -> tuple[Literal[False, "prefill"], ...]:
        """The values of `quantize_input` to build for: the plugins' for this checkpoint, or else both."""
        declared = self.model.quantisation.quantises_tokens(form)
        return ("prefill", False) if self.every_form else (quantize_input_for(declared),)

    def _linear(self) -> Iterator[Layer]:
        shapes = [
            (layer.name, layer.problem.n, layer.problem.k)
            for layer in self.model.projections()
            if isinstance(layer.problem, GemmProblem) and layer.problem.grouping == "dense"
        ]
        if vocabulary := self.size("vocab_size", 0):
            shapes.append(("lm_head", ceil_div(align(vocabulary, 64), self.model.parallel.tp), self.model.hidden))
        for name, n, k in shapes:
            flags = ("attention_bias", "qkv_bias") if _modules(name)[0].startswith("self_attn") else ("mlp_bias",)
            biases = (False, True) if name != "lm_head" and any(map(self.config.fields.get, flags)) else (False,)
            for form in self._forms(name):
                # `linear`'s own default is "prefill" but for NVFP4, whatever the checkpoint declares.
                for bias, wish in product(biases, dict.fromkeys((None, *self._wishes(form)))):
                    for problem in linear_problems(self.gpu, n, k, form, self.dtype, bias=bias, quantize_input=wish):
                        yield Layer(name, problem)
                if form == NVFP4 and self.model.quantisation.quantises_tokens(form):
                    # vLLM's plugin shares such a layer with vLLM's kernel, and so reads the scales in that one's order.
                    for bias, (label, size) in product(biases, ((name, (n, k)), (trials.NAME, trials.LINEAR))):
                        problems = linear_problems(self.gpu, *size, form, self.dtype, bias=bias, swizzled=True)
                        yield from (Layer(label, problem) for problem in problems)
                yield from self._linear_trial(form)

    def _linear_trial(self, form: Scheme) -> Iterator[Layer]:
        for wish in self._wishes(form):
            problems = linear_problems(self.gpu, *trials.LINEAR, form, self.dtype, quantize_input=wish)
            yield from (Layer(trials.NAME, problem) for problem in problems)

    def _small_weights(self) -> Iterator[tuple[str, int, torch.dtype]]:
        """Those that stay bf16 in every checkpoint, with their rows and the type of their results."""
        if experts := self.model.expert_count:
            yield from (("router", experts, torch.bfloat16), ("router", experts, torch.float32))
        if self.size("shared_expert_intermediate_size", 0):
            yield "shared_expert_gate", 1, torch.bfloat16
        if heads := self.size("linear_num_value_heads", 0):
            yield "in_proj_ba", 2 * heads // self.model.parallel.tp, torch.bfloat16
        if compresses := bool(self.config.items("compress_ratios")):
            yield from (("compressor", parts * self.size("head_dim"), torch.float32) for parts in (2, 4))
        if heads := self.size("index_n_heads", 0):
            head = self.size("index_head_dim")
            yield "indexer.weights_proj", heads if compresses else heads + head, torch.bfloat16
            if compresses:
                yield "indexer.compressor", 4 * head, torch.float32

    def _unquantised(self) -> Iterator[Layer]:
        for name, n, out_dtype in self._small_weights():
            biases = {False, name == "router" and self.config.word("model_type") == "gpt_oss"}
            # Only the methods for integers quantise these too.
            integers = [form for form in self._forms(name) if form.format.is_integer and out_dtype != torch.float32]
            result = torch.float32 if out_dtype == torch.float32 else self.dtype
            for form, bias in product((self._in_own_type(BF16), *integers), sorted(biases)):
                for problem in linear_problems(
                    self.gpu, n, self.model.hidden, form, self.dtype, out_dtype=result, bias=bias
                ):
                    yield Layer(name, problem)
                yield from self._linear_trial(form)

    @property
    def _activation(self) -> Activation:
        if self.config.word("model_type") == "gpt_oss":
            return "swigluoai"
        named = self.config.word("hidden_act") or self.config.word("hidden_activation")
        if "swiglu_alpha" in self.config:
            return "swigluoai_uninterleave"
        if named in ("gelu", "relu2"):
            return "gelu" if named == "gelu" else "relu2"
        return "gelu_tanh" if named.startswith("gelu") else "silu"

    def _experts(self) -> Iterator[Layer]:
        top_k = max(self.size(name, 0) for name in ("num_experts_per_tok", "experts_per_token", "top_k_experts"))
        if not (self.model.expert_count and top_k):
            return
        width, counts = self.model.expert_shards()
        shapes = [("experts", (count, top_k, self.model.hidden, width)) for count in counts]
        shapes.append((trials.NAME, (trials.EXPERTS, trials.TOP_K, trials.HIDDEN, trials.WIDTH)))
        for form in self._forms("experts"):
            stored_forms = [form]
            if form.scales and form.scales.rows > 1:
                # An engine repeats the scale of a block that would lie across two ranks, or the gate and up rows.
                side = max(32, gcd(width, form.scales.rows))
                refined = replace(form, scales=ScaleFormat(form.scales.type, side, side))
                stored_forms = [MXFP4] if self.model.expert_type == "e2m1" else list(dict.fromkeys((refined, form)))
            for (name, sizes), each, wish in product(shapes, stored_forms, self._wishes(form)):
                for problem in moe_problems(self.gpu, *sizes, each, self._activation, self.dtype, wish):
                    yield Layer(name, problem)
