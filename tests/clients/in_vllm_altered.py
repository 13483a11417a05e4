"""What the plugin does with each change in vllm_altered.py: it costs one part, and no result is wrong."""

import pytest
import torch
import vllm_altered
from vllm_checkpoints import qwen3
from vllm_checks import exact_experts, owners, qkv_error, routed, routing
from vllm_host import error
from vllm_layers import tokens
from vllm_models import V32, load  # noqa: F401

from sm12x_gemm.clients import seams
from sm12x_gemm.clients.vllm import reach

# ruff: noqa: F811

QUANTISATION = "vllm.model_executor.layers.quantization"
# vLLM's own kernels quantise the tokens to FP8, twice in a layer of experts.
VLLMS_ERROR = 0.08


def worst_error(loaded, exact, gain=1):
    x, choice = tokens(3, 256, loaded.device), routing(3)
    return max(error(routed(loaded, x, *choice), gain * exact_experts(exact, x, *choice)), qkv_error(loaded, exact))


def test_a_model_that_meets_no_change_has_every_part(load):
    fields, checkpoint, exact = qwen3("fp8")
    loaded = load(fields, checkpoint)
    assert loaded.line.startswith("INFO") and f"vLLM {vllm_altered.VERSION} is untested" in loaded.line
    assert owners(loaded) == "moe linear bf16_linear" and worst_error(loaded, exact) < 5e-3


def test_a_renamed_class(load):
    fields, checkpoint, exact = qwen3("mxfp4")
    loaded = load(fields, checkpoint)
    assert loaded.line.startswith("WARNING") and f"moe ({QUANTISATION}.mxfp4.Mxfp4MoEMethod cannot be" in loaded.line
    assert owners(loaded) == "linear bf16_linear" and worst_error(loaded, exact) < VLLMS_ERROR


def test_a_new_argument(load):
    from vllm.model_executor.layers.indexer_topk import get_indexer_topk

    loaded = load(V32)
    assert loaded.line.startswith("WARNING") and "runs moe, linear, bf16_linear, attention, " in loaded.line
    assert "topk (vllm.model_executor.layers.indexer_topk.SparseIndexerTopk.forward_prefill takes (" in loaded.line
    assert not [target for target in seams.live if "topk" in target]
    logits, chosen = torch.randn(1, 50, device=loaded.device).float(), torch.zeros(1, 4, device=loaded.device).int()
    get_indexer_topk("auto").forward_prefill(logits, chosen[0, :1] * 0, chosen[0, :1] + 50, chosen, 4, first_index=0)
    assert chosen.sort().values.tolist() == logits.topk(4).indices.sort().values.tolist()


@pytest.mark.parametrize(
    ("variable", "ours", "said"),
    [
        ("DOUBLE_THE_EXPERTS", "linear", "config.FusedMoEConfig has an unknown option: output_gain is 2.0)"),
        ("UP_BEFORE_GATE", "linear", f"moe (a tiny layer of {QUANTISATION}.fp8.Fp8MoEMethod had a relative error of"),
        ("INVERT_SCALES", "moe", f"linear (a tiny layer of {QUANTISATION}.fp8.Fp8LinearMethod had a relative error"),
    ],
    ids=["an unknown option", "gate and up swapped", "a scale inverted"],
)
def test_a_change_of_meaning(load, monkeypatch, variable, ours, said):
    fields, checkpoint, exact = qwen3("fp8")
    loaded, gain = load(fields, checkpoint, variables={variable: "1"}), 2 if variable == "DOUBLE_THE_EXPERTS" else 1
    assert loaded.line.startswith("WARNING") and said in loaded.line
    assert owners(loaded) == f"{ours} bf16_linear" and worst_error(loaded, exact, gain) < VLLMS_ERROR
    # A plugin that trusted this release would be wrong.
    monkeypatch.setattr(reach, "TESTED", [vllm_altered.VERSION])
    assert worst_error(load(fields, checkpoint), exact, gain) > 0.3
