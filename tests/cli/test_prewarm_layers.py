"""Prewarming covers `linear` and `moe`: each problem that a real call makes must be among those that it builds."""

import argparse
import json
from dataclasses import replace

import pytest
import torch
from layer_calls import FORMS

from sm12x_gemm import nn, testing
from sm12x_gemm.base.formats import FLOAT32_BLOCKS, ScaleFormat
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.cli import main
from sm12x_gemm.core import launch, manifest, planner, runtime, stored
from sm12x_gemm.prewarm import inputs, trials
from sm12x_gemm.weights.schemes import Scheme

GPU = GPUS["rtx-pro-6000"]
SIZES = (1, 9, 16, 17, 300)
MODEL = dict(
    model_type="qwen3_moe", hidden_size=256, num_attention_heads=4, num_key_value_heads=1, head_dim=128,
    num_hidden_layers=2, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, vocab_size=1000,
)  # fmt: skip
QKV, O_PROJ, HEAD = (768, 256), (256, 512), (1024, 256)


@pytest.fixture(autouse=True)
def _plain_settings(setenv):
    setenv(EMULATE=None, BATCH_INVARIANT=None)


@pytest.fixture
def prewarmed(tmp_path):
    """The problems that prewarm builds for these options, and for a config.json with any `fields`."""

    def problems(*options, **fields):
        if fields:
            (tmp_path / "config.json").write_text(json.dumps(fields))
            options += ("--model", tmp_path)
        inputs.add_arguments(parser := argparse.ArgumentParser())
        work = inputs.Inputs(parser.parse_args(map(str, options))).work(GPU, GPU)
        return {each.problem for each in work if each.name != trials.NAME}

    return problems


@pytest.fixture
def sent(simulated, monkeypatch):
    """The problems of a call, with its kernels left out."""
    met = []
    monkeypatch.setattr(manifest, "record", met.append)
    monkeypatch.setattr(runtime.Runtime, "launcher", lambda *_: lambda *_: None)
    monkeypatch.setattr(launch.BoundLaunch, "parameters", lambda *_: b"")

    def problems(call, *arguments):
        met.clear(), runtime.forget_calls()
        with torch.no_grad():
            call(*arguments)
        assert met
        return {problem.for_any_m() for problem in met}

    return problems


def as_in_an_engine(module, format):
    """Engines hold an integer row's scale in the model's type, where the modules have float32."""
    for name, tensor in module.named_buffers():
        if format.startswith("int") and name.endswith("scale"):
            tensor.data = tensor.bfloat16()
    return module


def by_linear(sent, shape, format, **options):
    module = as_in_an_engine(nn.Linear(*shape[::-1], format=format, **options), format)
    return set().union(*(sent(module, torch.zeros(m, shape[1], dtype=torch.bfloat16)) for m in SIZES))


def by_experts(sent, format, width=128, count=4, **options):
    module = as_in_an_engine(nn.Experts(count, 256, width, format=format, **options), format)
    x = torch.zeros(300, 256, dtype=torch.bfloat16)
    return set().union(*(sent(module, x[:m], torch.zeros(m, 2).int(), torch.zeros(m, 2)) for m in SIZES))


def group(targets=("Linear",), **weights):
    return {"weights": {"type": "float"} | weights, "targets": list(targets)}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group(**weights)}, "ignore": ["lm_head"]}


@pytest.mark.parametrize(
    ("format", "quantisation"),
    [
        ("bf16", None),
        ("fp8", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("fp8-32", {"quant_method": "fp8", "weight_block_size": [32, 32]}),
        ("fp8-tensor", {"quant_method": "fp8"}),
        ("fp8-tensor", {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}),
        ("nvfp4", {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}),
        ("mxfp4", {"quant_method": "mxfp4"}),
        ("fp8-rows", compressed(num_bits=8, strategy="channel")),
        ("nvfp4", compressed(num_bits=4, strategy="tensor_group", group_size=16)),
        ("int4-32", compressed(type="int", num_bits=4, strategy="group", group_size=32)),
        ("int8-rows", compressed(type="int", num_bits=8, strategy="channel")),
        ("int8-rows-zeros", compressed(type="int", num_bits=8, strategy="channel", symmetric=False)),
        ("int4", {"quant_method": "gptq", "bits": 4, "group_size": 128}),
        ("int4-64-zeros", {"quant_method": "awq", "w_bit": 4, "q_group_size": 64}),
        ("int4-64", {"quant_method": "awq", "w_bit": 4, "q_group_size": 64, "zero_point": False}),
        (
            "int8",
            {"quant_method": "auto-round", "bits": 4, "group_size": 128, "extra_config": {".*_proj": {"bits": 8}}},
        ),
    ],
)
def test_a_model_in_one_format(prewarmed, sent, format, quantisation):
    needed = by_linear(sent, QKV, format) | by_linear(sent, O_PROJ, format) | by_experts(sent, format)
    needed |= by_linear(sent, HEAD, "bf16") | by_linear(sent, (4, 256), "bf16", out_dtype=torch.float32)
    assert needed <= prewarmed(**MODEL, quantization_config=quantisation)


@pytest.mark.parametrize("width", [32, 96, 192])
def test_experts_whose_shards_split_blocks(prewarmed, sent, width):
    fields = MODEL | {"moe_intermediate_size": 4 * width, "quantization_config": {"weight_block_size": [128, 128]}}
    assert by_experts(sent, "fp8", width) <= prewarmed("--tp", 4, **fields)
    assert by_experts(sent, "fp8", 4 * width, 1) <= prewarmed("--tp", 4, "--ep", **fields)


def test_a_model_in_mixed_formats_gets_each_and_no_other(prewarmed, sent):
    algorithms = {"mlp.experts": "W4A16_NVFP4"} | {f"self_attn.{each}_proj": "FP8" for each in "qkvo"}
    listed = {f"model.language_model.layers.{at}.{name}": algorithms[name] for at in (0, 1) for name in algorithms}
    layers = {name: {"quant_algo": each} for name, each in (listed | {"lm_head": "W4A16_NVFP4"}).items()}
    built = prewarmed(**MODEL, quantization_config={"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    needed = by_linear(sent, QKV, "fp8-rows") | by_linear(sent, QKV, "fp8-tensor") | by_linear(sent, HEAD, "nvfp4")
    needed |= by_linear(sent, O_PROJ, "fp8-tensor") | by_experts(sent, "nvfp4") | by_linear(sent, (4, 256), "bf16")
    assert built == needed | by_linear(sent, (4, 256), "bf16", out_dtype=torch.float32)


@pytest.mark.parametrize("attention", ["model.layers.*.self_attn", "model.layers.?.self_attn*", "re:.*self_attn.*"])
def test_modules_that_are_left_out_are_bf16(prewarmed, sent, attention):
    quantisation = {"quant_algo": "NVFP4", "ignore": [attention, "model.layers.2*"]}
    built, plain = prewarmed(**MODEL, quantization_config=quantisation), by_experts(sent, "bf16")
    assert by_linear(sent, QKV, "bf16") | by_experts(sent, "nvfp4") <= built
    assert built.isdisjoint(by_linear(sent, QKV, "nvfp4") | plain)
    assert plain <= prewarmed(**MODEL, num_nextn_predict_layers=1, quantization_config=quantisation)


NVFP4 = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}


@pytest.mark.parametrize(
    ("fields", "beside"),
    [
        ({}, {"quantization": NVFP4}),
        ({"quantization_config": {"quant_method": "modelopt"}}, {"quantization": NVFP4}),
        ({"quantization_config": {"quant_method": "modelopt", "quantization": NVFP4}}, None),
        ({"quantization_config": {"weight_block_size": [128, 128], "moe_quant_algo": "NVFP4"}}, None),
        (
            {"quantization_config": NVFP4 | {"ignore": ["*.mlp*"]}, "enable_moe_block": True, "intermediate_size": 64},
            None,
        ),
    ],
)
def test_nvfp4_wherever_it_is_named(prewarmed, sent, tmp_path, fields, beside):
    if beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    built = {each for each in prewarmed(**MODEL | fields) if each.kind.startswith("moe")}
    assert built == by_experts(sent, "nvfp4", quantize_input="prefill")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"quantization_config": compressed(targets=["re:.*ffn.*"], num_bits=4, group_size=16)}, "not known by name"),
        ({"quantization_config": {"quant_method": "modelopt"}}, 'format "modelopt", which is unknown'),
        ({"quantization_config": {"quant_algo": "FP6"}}, 'format "fp6", which is unknown'),
        ({"quantization_config": NVFP4, "layer_types": ["mamba"]}, "mamba"),
    ],
)
def test_a_format_that_cannot_be_told_or_placed_is_an_error(prewarmed, fields, pattern):
    with pytest.raises(ValueError, match=pattern):
        prewarmed(**MODEL | fields)


def test_unknown_layers_leave_the_other_kernels_of_an_unquantised_model(prewarmed):
    with pytest.warns(UserWarning, match="nothing is built for linear and moe.*mamba"):
        built = prewarmed(**MODEL, layer_types=["mamba"], index_n_heads=32, index_head_dim=128)
    assert {problem.kind for problem in built} == {"logits", "schedule"}


def test_gpt_oss(prewarmed, sent):
    quantisation = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    with pytest.warns(UserWarning, match="inferred from its fields"):
        built = prewarmed(**MODEL | {"model_type": "gpt_oss"}, attention_bias=True, quantization_config=quantisation)
    assert by_experts(sent, "mxfp4", activation="swigluoai") | by_linear(sent, QKV, "bf16", bias=True) <= built


def test_fp4_experts_beside_fp8_blocks(prewarmed, sent):
    built = prewarmed(**MODEL, expert_dtype="fp4", quantization_config={"weight_block_size": [128, 128]})
    assert {each for each in built if each.kind.startswith("moe")} == by_experts(
        sent, "mxfp4", quantize_input="prefill"
    )


def test_all_layouts_add_tokens_that_are_not_quantised(prewarmed, sent):
    fields = MODEL | {"quantization_config": {"weight_block_size": [128, 128]}}
    needed = by_linear(sent, QKV, "fp8", quantize_input=False)
    assert needed <= prewarmed("--all-layouts", **fields) - prewarmed(**fields)


def test_blocks_of_32_are_built_for_the_gemms_too(prewarmed, sent):
    built = prewarmed("--all-layouts", **MODEL, quantization_config={"weight_block_size": [32, 32]})
    for kind in ("f32", "packed"):
        formats = testing.Formats(ScaleFormat(kind, 1, 32), ScaleFormat("f32", 32, 32))
        assert sent(testing.dense(5, *QKV, "cpu", formats).run) <= built


@pytest.mark.parametrize("shape", [(128, 128), (100, 384)])
def test_a_shape_covers_linear_with_any_bias_and_scale_type(prewarmed, sent, shape):
    built = prewarmed("--gemm", "{}x{}".format(*shape))
    for kind in ("f32", "e8m0", "bf16"):
        form = Scheme("e4m3", replace(FLOAT32_BLOCKS, type=kind))
        for bias in (None, torch.bfloat16, torch.float32):
            assert all(sent(testing.linear(m, *shape, "cpu", form, bias=bias).run) <= built for m in SIZES)


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "nvfp4", "bf16"])
@pytest.mark.parametrize("recorded_at", [1, 300])
def test_a_manifest_of_one_size_has_the_kernels_of_all(prewarmed, sent, monkeypatch, tmp_path, name, recorded_at):
    def run(m):
        testing.linear(m, 256, 512, "cpu", FORMS[name]).run(), testing.moe(m, 4, 2, 256, 128, "cpu", FORMS[name]).run()

    lines = [json.dumps({"version": 1, "problem": stored.problem_to_json(each)}) for each in sent(run, recorded_at)]
    (tmp_path / "run").write_text("\n".join(lines))
    built = {plan for each in prewarmed("--manifest", tmp_path / "run") for plan in planner.all_plans(each, GPU)}
    used = set()
    monkeypatch.setattr(runtime.Runtime, "launcher", lambda _, plan, *__: used.add(plan) or (lambda *_: None))
    for m in (*SIZES, 4, 64, 5000):
        sent(run, m)
    assert used and used <= built


@pytest.mark.gpu
def test_no_layer_compiles_after_prewarming(device, setenv, tmp_path):
    setenv(CACHE_DIR=tmp_path / "cache", NO_COMPILE=1)
    (tmp_path / "config.json").write_text(json.dumps(MODEL | {"quantization_config": {"quant_algo": "NVFP4"}}))
    assert main(["prewarm", "--model", str(tmp_path), "--gemm", "128x128"]) == 0
    for m in SIZES:
        for case in (
            testing.linear(m, 128, 128, device, FORMS["e4m3-e8m0.128x128"], bias=torch.bfloat16),
            testing.linear(m, *QKV, device, FORMS["nvfp4"]),
            testing.moe(m, 4, 2, 256, 128, device, FORMS["nvfp4"]),
        ):
            case.run()
            assert case.check() <= 1
