"""Experts of every format and gate, in models that vLLM builds and loads, against their checkpoints' values."""

import copy
import re
from functools import partial

import pytest
import torch
from calls import on_gpu
from expert_checkpoints import KINDS, LAYER, SCHEMES, cases, exact_result, experts, named
from stand_ins import ON_GPU
from torch.nn import functional
from vllm_checkpoints import qwen3
from vllm_checks import routing
from vllm_host import error
from vllm_layers import ALONE, tokens
from vllm_models import QWEN3, load, untested, without_repacking  # noqa: F401

# isort: split
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic, kNvfp4DynamicToken
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

from sm12x_gemm import reference
from sm12x_gemm.clients.vllm import experts as part
from sm12x_gemm.clients.vllm.trials.checkpoints import drawn
from sm12x_gemm.clients.vllm.trials.throwaway import Draws
from sm12x_gemm.weights import layouts

# ruff: noqa: F811

ONLY_EXPERTS = {"SM12X_GEMM_DISABLE": "linear,bf16_linear"}


def model(kind, seed=0, width=128, dtype=torch.bfloat16, gated=True):
    """The fields of config.json, the checkpoint, and the experts' weights."""
    fields, others, _ = qwen3("bf16")
    tensors, exact = experts(kind, seed, width=width, dtype=dtype, gated=gated)
    fields |= {"quantization_config": KINDS[kind].config, "moe_intermediate_size": width, "dtype": str(dtype)[6:]}
    return fields, {name: each for name, each in others.items() if ".experts." not in name} | tensors, exact


def _to_fp8(x, scale=None, use_per_token_if_dynamic=False):
    """vLLM's compiled quantiser."""
    if scale is None:
        scale = (x.abs().amax(1, keepdim=True) if use_per_token_if_dynamic else x.abs().max().view(1)).float() / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def _to_mxfp4(x):
    """Triton's interpreter takes seconds over vLLM's."""
    values, scales = reference.per_token_cast_to_fp4(x, True, 32)
    return values.view(torch.uint8), scales.to(torch.float8_e8m0fnu).view(torch.uint8)


@pytest.fixture
def start(load, monkeypatch):
    for name in ("online.mxfp4", "utils.mxfp4_utils") * (not ON_GPU):
        monkeypatch.setattr(f"vllm.model_executor.layers.quantization.{name}.mxfp4_quantize", _to_mxfp4)
    monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", _to_fp8)
    monkeypatch.setattr(ALONE, "device", torch.device("cuda" if ON_GPU else "cpu"), raising=False)

    def started(kind, fields, checkpoint, mode="auto", variables=(), **where):
        asks = KINDS[kind].online and {"moe": {"weight": KINDS[kind].online}}
        variables = ONLY_EXPERTS | {"VLLM_RELOAD_MODE": mode} | dict(variables)
        return load(fields, checkpoint, variables=variables, asks=asks, **where)

    with torch.compiler.set_stance("force_eager"):  # vLLM compiles its quantiser of blocks
        yield started


def runner(loaded):
    return next(each for each in loaded.model.modules() if isinstance(each, MoERunner))


def routed(loaded, x, ids, weights):
    layer = runner(loaded)
    layer.gate = None
    layer.router._compute_routing = lambda *args, **kwargs: (weights.to(x.device), ids.to(x.device))
    with set_forward_context(None, loaded.config, num_tokens=len(x)):
        return layer(x, x[:, :4].contiguous()).cpu()


def experts_error(loaded, exact, count=3, **maths):
    assert part.moe_arguments(runner(loaded).routed_experts), loaded.line
    x = tokens(count, exact[0][0].shape[1], loaded.device).to(loaded.config.model_config.dtype)
    return error(routed(loaded, x, *routing(count)), exact_result(exact, x, *routing(count), **maths))


def reload_error(loaded, kind, **sizes):
    """After a reload, which must leave every tensor where CUDA graphs would have it."""
    _, checkpoint, exact = model(kind, seed=1, **sizes)
    addresses = sorted(parameter.data_ptr() for parameter in loaded.model.parameters())
    assert experts_error(loaded, exact) > 0.5
    reload_weights_from_iterator(loaded.config, loaded.model, iter(checkpoint.items()), True)
    assert sorted(parameter.data_ptr() for parameter in loaded.model.parameters()) == addresses
    return experts_error(loaded, exact)


def test_the_tests_checkpoints_are_packed_as_the_quantisers_pack_them():
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack

    for kind in ("ct-int4-zeros", "gptq", "awq"):
        like = SCHEMES["int4"].on_meta((64, 256))
        tensors, weight = drawn(Draws(), KINDS[kind].layout, like, 64, 256, 1.0)
        codes = torch.stack([weight.values % 16, weight.values // 16], 2).flatten(1).int()
        if kind == "gptq":
            packed = {"qweight": gptq_pack(codes.T, 4, 256, 64)}
        elif kind == "awq":
            packed = {"qweight": awq_pack(codes.T, 4, 256, 64), "qzeros": awq_pack(weight.zeros.T.int(), 4, 2, 64)}
        else:
            packed = {
                "weight_packed": pack_to_int32(codes.to(torch.int8) - 8, 4),
                "weight_zero_point": pack_to_int32(weight.zeros.to(torch.int8) - 8, 4, packed_dim=0),
            }
        assert all(torch.equal(tensors[name], each) for name, each in packed.items())


# These give a method that another kind or in_vllm_models.py has, in a way that only needs more kernels.
REPEATS = "bf16 fp8-128 fp8-32 modelopt-nvfp4 mixed-fp8 ct-nvfp4-a16 ct-int4 ct-int4-32 ct-int8* autoround-awq"


@pytest.mark.parametrize("kind", cases(named("*", but="fp16 mxfp8 ct-fp8-a16"), on_gpu=REPEATS))
def test_each_format_passes_its_trial_loads_and_reloads(start, untested, loaded_plans, launches, kind):
    fields, checkpoint, exact = model(kind)
    loaded = start(kind, fields, checkpoint)
    assert loaded.line.startswith("INFO") and len(launches) == 2, loaded.line
    assert experts_error(loaded, exact) < 5e-3 and set(launches[2:]) <= loaded_plans
    assert reload_error(loaded, kind) < 5e-3


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *((kind, "layerwise") for kind in ("ct-nvfp4", "awq")),
        *(on_gpu(kind, "layerwise") for kind in ("ct-int4-zeros", "gptq", "autoround-zeros")),
        *((kind, "direct") for kind in named("online-*")[:2]),
        *(on_gpu(kind, "direct") for kind in named("online-*")[2:]),
    ],
)
def test_the_other_way_to_reload(start, kind, mode):
    """By itself vLLM reloads directly, unless it quantises as it loads."""
    assert reload_error(start(kind, *model(kind)[:2], mode), kind) < 5e-3


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("ct-nvfp4", "2.up_proj.weight_global_scale"),
        ("ct-int4-zeros", "1.up_proj.weight_zero_point"),
        ("ct-fp8-rows", "3.down_proj.weight_scale"),
        ("modelopt-fp8", "0.up_proj.weight_scale"),
        ("gptq", "1.up_proj.qweight"),
        ("gptq", "2.gate_proj.scales"),
        ("awq", "3.up_proj.qzeros"),
        ("autoround-zeros", "3.down_proj.qzeros"),
        ("online-fp8-128", "2.up_proj.weight"),
    ],
)
def test_a_tensor_that_the_checkpoint_lacks_stops_the_load(start, kind, name):
    fields, checkpoint, _ = model(kind)
    del checkpoint[name := f"{LAYER}mlp.experts.{name}"]
    with pytest.raises(ValueError, match=re.escape(f"the checkpoint lacks {name}, so")):
        start(kind, fields, checkpoint)


@pytest.mark.parametrize("kind", cases(["ct-fp8-128", "ct-int4-zeros", "gptq", "awq"], on_gpu="gptq"))
def test_a_rank_whose_columns_cut_through_blocks_of_scales(start, kind):
    fields, checkpoint, exact = model(kind)
    assert experts_error(start(kind, fields, checkpoint, ranks=2), exact, columns=slice(64, None)) < 5e-3


def test_such_a_layer_that_is_not_taken_stops_the_load(start):
    with pytest.raises(ValueError, match=r"each rank's 64 columns of .*experts cut through a block of scales"):
        start("ct-fp8-128", *model("ct-fp8-128")[:2], ranks=2, variables={"SM12X_GEMM_DISABLE": "moe"})


@pytest.mark.parametrize("kind", ["ct-nvfp4", "awq"])
def test_a_rank_with_some_of_the_experts(start, kind):
    fields, checkpoint, exact = model(kind)
    assert experts_error(start(kind, fields, checkpoint, ranks=2, ep=True), exact, experts=(2, 3)) < 5e-3


@pytest.mark.parametrize(
    ("kind", "width"), [("modelopt-nvfp4", 48), pytest.param("online-mxfp4", 96, marks=pytest.mark.gpu)]
)
def test_a_width_that_vllm_would_pad(start, kind, width):
    fields, checkpoint, exact = model(kind, width=width)
    loaded = start(kind, fields, checkpoint)
    assert runner(loaded).routed_experts.w2_weight.shape == (4, 256, width // 2)
    assert experts_error(loaded, exact) < 5e-3 and reload_error(loaded, kind, width=width) < 5e-3


@pytest.mark.parametrize("kind", cases(["fp16", "awq"], on_gpu="awq"))
def test_a_float16_model(start, untested, kind):
    fields, checkpoint, exact = model(kind, dtype=torch.float16)
    assert experts_error(start(kind, fields, checkpoint), exact) < 5e-3


def test_a_draft_model(start):
    loaded = start("gptq", *(stored := model("gptq"))[:2])
    loaded.config.compilation_config.static_forward_context.clear()
    loaded.model = get_model(vllm_config=loaded.config, model_config=copy.copy(loaded.config.model_config))
    assert experts_error(loaded, stored[2]) < 5e-3


def swiglu_oai(gate, up, limit=7.0):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)


MINIMAX = {"activation": "swigluoai_uninterleave", "swiglu_limit": 2.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}


@pytest.fixture
def gate(monkeypatch):
    """gate(...) has Qwen3 build its experts with the arguments that another model gives."""
    from vllm.model_executor.models import qwen3_moe

    def set_arguments(build=qwen3_moe.FusedMoEFactory, **more):
        monkeypatch.setattr(qwen3_moe, "FusedMoEFactory", lambda **usual: build(**usual | more))

    return set_arguments


@pytest.mark.parametrize(
    ("arguments", "activation"),
    [
        ({"activation": "gelu_tanh"}, lambda gate, up: functional.gelu(gate, approximate="tanh") * up),
        ({"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}, lambda up: up.relu() ** 2),
        (MINIMAX | {"qat_activation_key": kNvfp4DynamicToken}, partial(swiglu_oai, limit=2.0)),
    ],
    ids=["Gemma 4", "Nemotron", "MiniMax-M3"],
)
def test_other_gates(start, untested, gate, arguments, activation):
    gate(**arguments)
    fields, checkpoint, exact = model("modelopt-nvfp4", gated="ckpt_names" not in arguments)
    assert experts_error(start("modelopt-nvfp4", fields, checkpoint), exact, activation=activation) < 5e-3


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"activation": "swiglustep"}, "the activation is swiglustep"),
        (MINIMAX | {"swiglu_alpha": 1.5}, "has a limit of 2.0, an alpha of 1.5 and a beta of 1.0"),
        ({"qat_activation_key": kMxfp8Dynamic}, "the model asks for an activation format"),
    ],
)
def test_gates_that_moe_lacks_are_left(start, without_repacking, gate, arguments, said):
    gate(**arguments)
    loaded = start("bf16", *model("bf16")[:2])
    assert said in loaded.line and part.moe_arguments(runner(loaded).routed_experts) is None


# As in the real model, neither size is one of Marlin's, and the width's groups of 32 do not divide evenly over ranks.
GPT_OSS = QWEN3 | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 192,
    "intermediate_size": 160,
    "head_dim": 64,
    "num_local_experts": 4,
    "layer_types": ["full_attention"],
    "quantization_config": {"quant_method": "mxfp4"},
}


def gpt_oss(seed=0):
    """A checkpoint of the experts alone, and for each projection its experts' weights and biases."""
    draws, checkpoint, exact = Draws(), {}, []
    draws.generator.manual_seed(seed)
    for name, n, k, size in (("gate_up_proj", 320, 192, 4.0), ("down_proj", 192, 160, 0.1)):
        like, bias = SCHEMES["mxfp4"].on_meta((n, k)), draws.normal(4, n).bfloat16()
        _, weight = drawn(draws, layouts.MXFP4, like, 4 * n, k, size)
        tensors = {"blocks": weight.values.view(4, n, -1, 16), "scales": weight.scales.view(4, n, -1), "bias": bias}
        checkpoint |= {f"{LAYER}mlp.experts.{name}_{ending}": tensor for ending, tensor in tensors.items()}
        exact.append((reference.dequantise_weight(weight).view(4, n, k), bias.double()))
    return checkpoint, exact


def gpt_oss_error(loaded, exact, columns):
    """Of several ranks, only the first adds the second bias."""
    ((w13, w13_bias), (w2, w2_bias)), x, (ids, weights) = exact, tokens(3, 192, loaded.device), routing(3)
    both = torch.einsum("th,enh->ten", x.cpu().double(), w13) + w13_bias
    hidden = swiglu_oai(both[..., 0::2], both[..., 1::2])[..., columns]
    each = torch.einsum("tew,ehw->teh", hidden, w2[..., columns]) + w2_bias * (not columns.start)
    shares = (weights[..., None] * (ids[..., None] == torch.arange(4))).sum(1)
    return error(routed(loaded, x, ids, weights), (shares[..., None] * each).sum(1))


@pytest.mark.parametrize(("ranks", "columns", "mode"), [(1, slice(0, 160), "direct"), (2, slice(96, 160), "layerwise")])
def test_gpt_oss_keeps_its_own_sizes(start, ranks, columns, mode):
    checkpoint, exact = gpt_oss()
    loaded = start("bf16", GPT_OSS, checkpoint, mode, ranks=ranks)
    layer = runner(loaded).routed_experts
    assert layer.w2_weight.shape == (4, 192, (columns.stop - columns.start) // 2), loaded.line
    assert gpt_oss_error(loaded, exact, columns) < 5e-3
    (checkpoint, exact), address = gpt_oss(seed=1), layer.w2_weight.data_ptr()
    reload_weights_from_iterator(loaded.config, loaded.model, iter(checkpoint.items()), True)
    assert gpt_oss_error(loaded, exact, columns) < 5e-3 and layer.w2_weight.data_ptr() == address


def test_gpt_oss_passes_its_trial_and_misses_a_bias(start, untested):
    checkpoint = {name: tensor for name, tensor in gpt_oss()[0].items() if "down_proj_bias" not in name}
    with pytest.raises(ValueError, match=r"the checkpoint lacks .*experts.0.down_proj.bias"):
        start("bf16", GPT_OSS, checkpoint)
