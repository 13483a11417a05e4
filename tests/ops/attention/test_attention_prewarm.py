"""From a model's configuration to its attention, top-k and hyper-connection kernels."""

import pytest

from sm12x_gemm import testing
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.prewarm.attention import attention_layers
from sm12x_gemm.prewarm.config import Config
from sm12x_gemm.prewarm.layers import Parallel
from sm12x_gemm.testing.mhc_cases import CALLS

V32 = {"hidden_size": 7168, "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_topk": 2048}
V4 = {"hidden_size": 4096, "num_attention_heads": 64, "o_lora_rank": 1024, "head_dim": 512, "index_topk": 512}


def layers(fields, tp=1):
    return attention_layers(Config("config.json", fields), Parallel(tp))


@pytest.mark.parametrize("gpu", ["gb10", "h100"])
@pytest.mark.parametrize(
    ("fields", "tp", "layout", "dim"),
    [(V32, 8, "v32", 576), (V32 | {"qk_rope_head_dim": 0}, 8, "v32", 512), (V4 | {"hc_mult": 4}, 2, "v4", 512)],
)
def test_they_are_all_that_the_models_calls_launch(simulated, setenv, monkeypatch, gpu, fields, tp, layout, dim):
    launched, heads = set(), fields["num_attention_heads"] // tp
    monkeypatch.setattr(runtime.Runtime, "launcher", lambda self, plan, grid: lambda *_: launched.add(plan))
    setenv(EMULATE=gpu)
    for rows in (1, 20, 150):
        testing.attention(rows, heads, 640, simulated, layout, dim=dim, slots=64).run()
        testing.unpaged_attention(rows, heads, 640, simulated, dim=dim, slots=64).run()
        testing.topk([0] * rows, 512, simulated, width=60_000).run()
        for step in CALLS if "hc_mult" in fields else ():
            testing.mhc(step, rows, 4096, simulated).run()
    card = runtime.runtime_for(simulated).gpu
    assert launched <= {plan for layer in layers(fields, tp) for plan in planner.all_plans(layer.problem, card)}
    assert {plan.kernel for plan in launched} >= {"attention", "attention_merge", "topk"}


def test_models_without_these_layers():
    assert layers({name: value for name, value in V32.items() if name != "index_topk"}) == []
    assert [layer.name for layer in layers(V32 | {"qk_rope_head_dim": 32, "hc_mult": 2})] == ["indexer top-k"]


def test_ranks_must_divide_the_heads():
    with pytest.raises(ValueError, match="--tp 3 does not divide num_attention_heads, which is 128"):
        layers(V32, 3)
