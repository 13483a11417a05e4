"""The layers of a model that reach this library, with the shapes that vLLM 0.35 gives them on one rank.

A model is told by its fields, so a new one that is built from known parts needs no code here.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..base.formats import ScaleFormat, ValueType
from ..base.integers import align, ceil_div
from ..core import stored
from ..core.problem import Problem
from ..ops.gemm.problem import GemmProblem
from ..ops.logits.problem import LogitsProblem
from ..ops.prenorm.problem import PrenormProblem
from .config import Config, NotUnderstoodError
from .quantisation import Quantisation

# Those whose layers were compared with vLLM's source.
CHECKED_TYPES = ("deepseek_v3", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "qwen3_moe", "qwen3_5_moe_text")
# Parts of fields' names that tell of layers with other shapes than those below.
FOREIGN_FIELDS = ("mamba_num", "mamba_d", "hybrid_override", "linear_attn_config", "index_kpool", "moe_latent")


@dataclass(frozen=True, slots=True)
class Layer:
    """`problem` has the layer's sizes. Rows, scale layouts and so on depend on the GPU, and are filled in later."""

    name: str
    problem: Problem


@dataclass(frozen=True, slots=True)
class Parallel:
    tp: int = 1
    dp: int = 1
    ep: bool = False


class Model:
    def __init__(self, config: Config, parallel: Parallel) -> None:
        self.config, self.size, self.parallel = config, config.size, parallel
        self.hidden = config.size("hidden_size")
        self.quantisation = Quantisation(config)
        self.block = self.quantisation.block

    def layers(self) -> list[Layer]:
        """Those that a server sends through DeepGEMM's calls."""
        layers = [*self._indexer(), *self._prenorm()]
        if block := self.block:
            scales = ScaleFormat("f32", 1, block), ScaleFormat("f32", block, block)
            for layer in (*self.projections(), *self._experts()):
                # vLLM gives dense layers of other shapes to other kernels.
                if isinstance(gemm := layer.problem, GemmProblem) and (
                    gemm.grouping != "dense" or (gemm.n % min(64, block) == 0 and gemm.k % block == 0)
                ):
                    layers.append(Layer(layer.name, replace(gemm, sfa=scales[0], sfb=scales[1])))
        if layers:
            self.warn_if_unchecked()
        return layers

    def projections(self) -> list[Layer]:
        """The weights of attention and of the MLPs, whatever their format."""
        self._check_understood()
        return [*self._attention(), *self._linear_attention(), *self._mlp()]

    def warn_if_unchecked(self) -> None:
        if (kind := self.config.word("model_type")) not in CHECKED_TYPES:
            warnings.warn(
                f"the layers of model type {stored.show(kind)} were inferred from its fields. Serve it once with "
                "SM12X_GEMM_NO_COMPILE=1 to confirm that none is missing.",
                stacklevel=1,
            )

    def _check_understood(self) -> None:
        for name in self.config.fields:
            if name.startswith(FOREIGN_FIELDS) and name in self.config:
                raise NotUnderstoodError(self.config, f"it has the field {stored.show(name)}")
        for kind in self.config.items("layer_types"):
            if not str(kind).endswith("_attention"):
                raise NotUnderstoodError(self.config, f"it has layers of type {stored.show(kind)}")

    def _share(self, field: str, count: int = 1, ranks: int | None = None) -> int:
        """One rank's part of `count` times a field."""
        total, ranks = count * self.size(field), ranks or self.parallel.tp
        if total % ranks:
            flags = f"--tp {self.parallel.tp}" + (f" with --dp {self.parallel.dp}" if ranks > self.parallel.tp else "")
            raise ValueError(f"{flags} does not divide {field}, which is {total // count} in {self.config.origin}")
        return total // ranks

    def _linear(self, name: str, n: int, k: int) -> Iterator[Layer]:
        yield Layer(name, GemmProblem(1, n, k))

    def _row_parallel(self, name: str, k: int) -> Iterator[Layer]:
        if self.block and k % self.block and self.parallel.tp > 1:
            raise ValueError(
                f"--tp {self.parallel.tp} does not divide {name} into whole {self.block}-wide scale blocks: it leaves "
                f"{k} columns on each rank, which vLLM refuses. Use a smaller --tp."
            )
        yield from self._linear(name, self.hidden, k)

    def _attention(self) -> Iterator[Layer]:
        heads = self._share("num_attention_heads")
        if "o_lora_rank" in self.config:
            yield from self._grouped_output_attention(heads)
        elif "kv_lora_rank" in self.config:
            yield from self._latent_attention(heads)
        else:
            yield from self._plain_attention(heads)
        if "index_n_heads" in self.config:
            width = self.size("index_n_heads") * self.size("index_head_dim")
            yield from self._linear("indexer.wq_b", width, self.size("q_lora_rank"))

    def _plain_attention(self, heads: int) -> Iterator[Layer]:
        kv_field = "num_key_value_heads" if "num_key_value_heads" in self.config else "num_attention_heads"
        head = self.size("head_dim", max(1, self.hidden // self.size("num_attention_heads")))
        yield from self._attention_of(heads, head, kv_field)
        if "global_head_dim" in self.config:  # Gemma 4's layers without a window have heads of their own
            kv_field = "num_global_key_value_heads" if "num_global_key_value_heads" in self.config else kv_field
            yield from self._attention_of(heads, self.size("global_head_dim"), kv_field)

    def _attention_of(self, heads: int, head: int, kv_field: str) -> Iterator[Layer]:
        # Ranks share a key head when there are fewer of those than ranks.
        kv_heads = self._share(kv_field) if self.parallel.tp % self.size(kv_field) else 1
        gated = self.config.fields.get("attn_output_gate", "linear_num_key_heads" in self.config)
        yield from self._linear("qkv_proj", (heads * (2 if gated else 1) + 2 * kv_heads) * head, self.hidden)
        yield from self._row_parallel("o_proj", heads * head)

    def _latent_attention(self, heads: int) -> Iterator[Layer]:
        """MLA, as in DeepSeek V3."""
        q_rank, kv_rank = self.size("q_lora_rank", 0), self.size("kv_lora_rank")
        nope, rope, value = map(self.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        yield from self._linear("fused_qkv_a_proj" if q_rank else "kv_a_proj", q_rank + kv_rank + rope, self.hidden)
        yield from self._linear("q_b_proj" if q_rank else "q_proj", heads * (nope + rope), q_rank or self.hidden)
        yield from self._linear("kv_b_proj", heads * (nope + value), kv_rank)
        yield from self._row_parallel("o_proj", heads * value)

    def _grouped_output_attention(self, heads: int) -> Iterator[Layer]:
        """As in DeepSeek V4."""
        q_rank, o_rank, head = map(self.size, ("q_lora_rank", "o_lora_rank", "head_dim"))
        groups = self._share("o_groups")
        yield from self._linear("fused_wqa_wkv", q_rank + head, self.hidden)
        yield from self._linear("wq_b", heads * head, q_rank)
        yield Layer("wo_a", GemmProblem(1, o_rank, heads * head // groups, grouping="batched", groups=groups))
        yield from self._row_parallel("wo_b", groups * o_rank)
        if self.size("num_nextn_predict_layers", 0):
            yield from self._linear("mtp.e_proj", self.hidden, self.hidden)

    def _linear_attention(self) -> Iterator[Layer]:
        """Gated DeltaNet, as in Qwen3.5."""
        if "linear_num_key_heads" in self.config or "linear_attention" in self.config.items("layer_types"):
            keys = self._share("linear_num_key_heads") * self.size("linear_key_head_dim")
            values = self._share("linear_num_value_heads") * self.size("linear_value_head_dim")
            yield from self._linear("in_proj_qkvz", 2 * keys + 2 * values, self.hidden)
            yield from self._row_parallel("out_proj", values)
        if self.size("mtp_num_hidden_layers", 0):
            yield from self._linear("mtp.fc", self._share("hidden_size"), 2 * self.hidden)

    @property
    def expert_count(self) -> int:
        return max(self.size(name, 0) for name in ("n_routed_experts", "num_experts", "num_local_experts"))

    @property
    def has_mlp_beside_experts(self) -> bool:
        """As in Gemma 4, where the experts are a module of the layer itself."""
        return bool(self.config.fields.get("enable_moe_block"))

    def _gated_mlp(self, name: str, field: str, count: int = 1) -> Iterator[Layer]:
        # With all three kinds of parallelism vLLM may split the tokens among the ranks instead of the weights.
        whole = [count * self.size(field)] * (self.parallel.ep and self.parallel.dp > 1 and self.parallel.tp > 1)
        for width in (self._share(field, count), *whole):
            yield from self._row_parallel(f"{name}.down_proj", width)
            yield from self._linear(f"{name}.gate_up_proj", 2 * width, self.hidden)

    def _mlp(self) -> Iterator[Layer]:
        if (
            not self.expert_count
            or self.has_mlp_beside_experts
            or self.size("first_k_dense_replace", 0)
            or self.size("decoder_sparse_step", 1) > 1
            or self.config.fields.get("moe_layer_freq") not in (None, 1)
            or self.config.items("mlp_only_layers")
            or "dense" in self.config.items("mlp_layer_types")
        ):
            yield from self._gated_mlp("mlp", "intermediate_size")
        if count := self.size("n_shared_experts", 0):
            yield from self._gated_mlp("shared_experts", "moe_intermediate_size", count)
        elif self.size("shared_expert_intermediate_size", 0):
            yield from self._gated_mlp("shared_expert", "shared_expert_intermediate_size")

    def expert_shards(self) -> tuple[int, list[int]]:
        """An expert's width on one rank, and the numbers of experts that ranks hold."""
        count = self.expert_count
        field = "moe_intermediate_size" if "moe_intermediate_size" in self.config else "intermediate_size"
        ranks = self.parallel.tp * self.parallel.dp
        if not self.parallel.ep:
            width, counts = self._share(field, ranks=ranks), {count}
        elif ranks > count:
            raise ValueError(f"--ep cannot spread the {count} experts of {self.config.origin} over {ranks} ranks")
        else:
            width, counts = self.size(field), {count // ranks, ceil_div(count, ranks)}
        return width, sorted(counts)

    @property
    def expert_type(self) -> ValueType:
        """In a model whose other weights are FP8 in blocks."""
        stored_as = self.config.word("expert_dtype", "fp4" if "o_lora_rank" in self.config else "fp8")
        if stored_as not in ("fp4", "fp8"):
            raise NotUnderstoodError(self.config, f"its expert_dtype is {stored.show(stored_as)}, not fp4 or fp8")
        return "e2m1" if stored_as == "fp4" else "e4m3"

    def _experts(self) -> Iterator[Layer]:
        if not (self.expert_count and self.block):
            return
        (width, counts), b_type = self.expert_shards(), self.expert_type
        width = align(width, self.block)  # vLLM pads a shard to whole blocks before it uses these kernels
        for groups in counts:
            for name, n, k in (("experts.w13", 2 * width, self.hidden), ("experts.w2", self.hidden, width)):
                yield Layer(name, GemmProblem(1, n, k, b_type=b_type, grouping="indexed", groups=groups))
                if self.parallel.ep and b_type == "e4m3":
                    yield Layer(name, GemmProblem(1, n, k, grouping="masked", groups=groups))

    def _indexer(self) -> Iterator[Layer]:
        if "index_n_heads" in self.config:
            self._share("num_attention_heads")  # the indexer itself is whole on every rank
            yield Layer("indexer", LogitsProblem(self.size("index_n_heads"), self.size("index_head_dim")))

    def _prenorm(self) -> Iterator[Layer]:
        if streams := self.size("hc_mult", 0):
            # The first layer sees the embedding before it is copied to each stream.
            for k in (streams * self.hidden, self.hidden):
                yield Layer("hyper-connections", PrenormProblem(1, (streams + 2) * streams, k))
