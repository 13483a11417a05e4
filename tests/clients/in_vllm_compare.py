"""What `sm12x-gemm compare` adds to vLLM itself: its flags, its worker's extension and its random weights."""

import json
import logging
from types import SimpleNamespace

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import DummyModelLoader
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm_models import QWEN3, load, without_repacking  # noqa: F401

from sm12x_gemm.clients.vllm.comparison import Setup, child, random_weights, worker

# ruff: noqa: F811

LOAD_WEIGHTS = DummyModelLoader.load_weights
IGNORED = {"ignore": ["lm_head", "model.layers.0.mlp.gate"]}
FOUR = {"num_bits": 4, "symmetric": True, "dynamic": False}


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": FOUR | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}} | IGNORED


FORMATS = {
    "fp8": {},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16} | IGNORED,
    "mxfp8": {"quant_method": "modelopt", "quant_algo": "MXFP8"} | IGNORED,
    "inverted nvfp4": compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16),
    "int8": compressed("pack-quantized", type="int", strategy="group", group_size=128, num_bits=8),
    "awq": {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 128,
        "zero_point": True,
        "modules_to_not_convert": ["mlp.gate"],
    },
    "online": None,
}


@pytest.fixture
def start(load, monkeypatch):
    """Loads a model as a worker with the extension does."""
    monkeypatch.setattr(
        "vllm_models._random_weights", lambda *given: random_weights.SEAMS[0].hook(LOAD_WEIGHTS, *given)
    )
    monkeypatch.setattr(logging.getLogger("vllm.sm12x_gemm"), "filters", [])
    monkeypatch.setattr(random_weights, "filled", [])
    monkeypatch.setattr(worker, "_lines", [])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Test Card")

    def start_worker(fields, **options):
        extended = worker.Extension()
        extended.vllm_config = SimpleNamespace(load_config=SimpleNamespace(load_format="dummy"))
        extended.init_worker_extension()
        return load(fields, **options), extended.sm12x_describe()

    return start_worker


@pytest.mark.parametrize("name", FORMATS)
def test_random_weights_add_less_than_a_token_holds(start, name):
    fields = QWEN3 | ({} if name == "fp8" else {"quantization_config": FORMATS[name]})
    loaded, described = start(fields, asks={"linear": "fp8_per_block"} if name == "online" else None)
    assert described["is_plugin_in_use"] and " runs moe, linear" in described["plugin"] and described["random_weights"]
    (layer,), embed = loaded.model.model.layers, loaded.model.model.embed_tokens
    x = layer.post_attention_layernorm.forward_native(embed.weight[:4])
    assert 0.9 < embed.weight.float().std() < 1.1
    assert 0.3 < layer.self_attn.qkv_proj(x)[0].float().std() < 0.8
    if name in ("fp8", "nvfp4", "awq"):
        with set_forward_context(None, loaded.config, num_tokens=len(x)):
            assert 0.005 < layer.mlp(x).float().std() < 0.2


def test_random_weights_spread_tokens_over_the_experts_and_are_the_same_each_time(start, without_repacking):
    fields = QWEN3 | {"num_experts": 16, "vocab_size": 1024}
    first, second = (start(fields)[0] for _ in range(2))
    (layer,), x = first.model.model.layers, first.model.model.embed_tokens.weight
    chosen = (x.float() @ layer.mlp.gate.weight.float().T).topk(2).indices
    shares = chosen.flatten().bincount(minlength=16) / 128
    assert shares.min() > 0.6 and shares.max() < 1.5
    for one, other in zip(first.model.parameters(), second.model.parameters(), strict=True):
        assert torch.equal(one.float(), other.float())


def test_a_tied_head_does_not_repeat_its_token(start):
    model = start(QWEN3 | {"tie_word_embeddings": True})[0].model.model
    logits = model.norm.forward_native(model.embed_tokens.weight).float() @ model.embed_tokens.weight.float().T
    assert logits.softmax(-1).diagonal().max() < 0.2


def test_vllm_takes_the_commands_settings(serve, tmp_path):
    serve("12.0")
    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    args = child.engine_args(Setup(str(tmp_path), ["--load-format", "dummy", "--max_num_seqs=8"], is_reduced=True))
    assert (args.max_num_seqs, args.skip_tokenizer_init) == (8, True)
    assert resolve_obj_by_qualname(args.worker_extension_cls) is worker.Extension
