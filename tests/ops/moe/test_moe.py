"""moe on random layers: formats, sizes, routing, launches and bits."""

from dataclasses import replace

import pytest
import torch
from calls import far, int32, on_gpu, padded, twin, unguarded
from layer_calls import EXPERT_FORMS, FEW, MANY, both_paths, checked, every_form, experts

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.core import planner, runtime, survey
from sm12x_gemm.testing import Random, same_bits
from sm12x_gemm.testing.inputs import poison

pytest_plugins = "call_fixtures"


@both_paths
@every_form(EXPERT_FORMS, "e4m3-f32.64x64")
def test_formats_at_sizes_that_end_inside_blocks(device, tokens, name):
    checked(testing.moe(tokens, 3, 2, 288, 160, device, EXPERT_FORMS[name], bias=torch.bfloat16))


@both_paths
@every_form(["fp8", "fp8-rows", "mxfp4", "nvfp4", "bf16", "e4m3-f32.32x32"], "fp8", "fp8-rows", "mxfp4", "nvfp4")
def test_formats_at_sizes_of_whole_blocks(device, tokens, name):
    checked(experts(tokens, device, name))


@both_paths
@pytest.mark.parametrize(
    ("first", "second"), [("nvfp4", "fp8"), ("fp8", "mxfp4"), ("bf16", "nvfp4"), on_gpu("mxfp4", "bf16")]
)
def test_each_half_has_its_own_format(device, tokens, first, second):
    checked(replace(experts(tokens, device, first), w2=experts(tokens, device, second).w2))


@both_paths
@pytest.mark.parametrize(
    ("name", "hidden", "width", "activation"),
    [
        on_gpu("mxfp4", 96, 96, "swigluoai"),
        on_gpu("nvfp4", 160, 96, "swigluoai"),
        on_gpu("fp8", 160, 96, "swigluoai"),
        on_gpu("bf16", 32, 32, "gelu_tanh"),
        on_gpu("mxfp4", 2880, 2880, "swigluoai"),
    ],
)
def test_odd_sizes(device, tokens, name, hidden, width, activation):
    form = EXPERT_FORMS[name]
    checked(testing.moe(tokens, 2, 2, hidden, width, device, form, bias=torch.float32, activation=activation))


@both_paths
@pytest.mark.parametrize("activation", ["silu", "swigluoai", "swigluoai_uninterleave", "gelu_tanh", on_gpu("gelu")])
def test_activations_with_a_limit_biases_and_an_output_scale(device, tokens, activation):
    checked(experts(tokens, device, bias=torch.float16, activation=activation, swiglu_limit=1.5, output_scale=2.5))


@pytest.mark.parametrize(("tokens", "quantises"), [(FEW, False), (MANY, False), (MANY, True), on_gpu(700, False)])
@every_form(["fp8", "fp8-rows", "mxfp4", "nvfp4"], "fp8")
def test_squared_relu_with_no_gate(device, tokens, quantises, name):
    options = {"activation": "relu2", "quantize_input": quantises, "bias": torch.bfloat16}
    checked(testing.moe(tokens, 3, 2, 160, 288, device, EXPERT_FORMS[name], **options))


@both_paths
@every_form(["fp8", "mxfp4", "nvfp4"], "nvfp4")
def test_float16(device, tokens, name):
    case = experts(tokens, device, name, dtype=torch.float16)
    case.topk_weights = case.topk_weights.half()
    assert checked(case).dtype == torch.float16


@pytest.mark.parametrize("tokens", [on_gpu(1), on_gpu(16), on_gpu(17), on_gpu(300)])
def test_top_32_of_1024_experts(device, tokens):
    case = testing.moe(tokens, 1024, 32, 64, 32, device, EXPERT_FORMS["nvfp4"])
    case.topk_ids[0, :2] = int32([1023, 0], device)
    checked(case)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("crowded", [False, True])
def test_a_models_layer_at_many_sizes(device, name, crowded):
    for tokens in (1, 2, 5, 16, 17, 64, 1000):
        checked(testing.moe(tokens, 64, 8, 2048, 512, device, EXPERT_FORMS[name], crowded=crowded))


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_a_second_half_in_blocks_of_24_columns(device, launches, name):
    case, gpu = testing.moe(11, 4, 2, 192, 160, device, EXPERT_FORMS[name]), runtime.runtime_for(device).gpu
    down = next(each for each in survey.problems_of(case.bound(sm12x_gemm), gpu) if not each.activation)
    plan = next(each for each in planner.possible(replace(down, m=11), gpu) if each.halves == 3)
    with planner.forced(plan):
        checked(case)
    assert launches[-1] == plan


@pytest.mark.parametrize(("tokens", "most"), [(0, 0), (1, 2), (16, 2), (17, 4), (150, 4)])
def test_launches_with_every_slot_on_one_expert(device, launches, tokens, most):
    case = experts(tokens, device)
    case.topk_ids.fill_(2)
    assert checked(case).shape == (tokens, 128)
    assert len(launches) <= most


@both_paths
def test_an_expert_map(device, tokens):
    case = experts(tokens, device, expert_map=int32([-1, 3, 0, -1, 4, 2, 2**31 - 1, -7], device))
    case.topk_ids = Random(device).integers(-2, 10, (tokens, 2))
    case.topk_ids[:3] = int32([[1, 4], [6, 5], [8, 0]], device)
    result = checked(case)
    local = int32([-1, 3, 0, -1, -1, 2, -1, -1, -1, -1, -1, -1], device)[case.topk_ids]
    assert same_bits(result, sm12x_gemm.moe(case.x, case.w13, case.w2, local, case.topk_weights))


@both_paths
@pytest.mark.parametrize("mapped", [False, True])
def test_wide_ids_that_only_look_valid_when_narrowed(device, tokens, mapped):
    case = experts(tokens, device, **({"expert_map": int32([3, 2, 1, 0], device)} if mapped else {}))
    case.topk_ids = case.topk_ids.long()
    case.topk_ids[:3] = torch.tensor([[2**32, 2**32 + 1], [1 - 2**32, -(2**63)], [4, 3]])
    result = checked(case)
    assert not result[:2].any() and result[2].any()


@both_paths
def test_nan_where_no_live_slot_looks_changes_nothing(device, tokens):
    case = experts(tokens, device, "nvfp4", bias=torch.bfloat16)
    case.topk_ids[case.topk_ids == 0] = -1
    case.topk_ids[1] = 4
    clean = checked(twin(case))
    case.x[1], case.topk_weights[(case.topk_ids < 0) | (case.topk_ids > 3)] = torch.nan, torch.nan
    for part in (*case.w13, *case.w2, case.options["w13_bias"], case.options["w2_bias"]):
        poison(part, 0)
    assert same_bits(case.run(), clean) and not clean[1].any()


@both_paths
def test_a_token_of_nan_spoils_no_other(device, tokens):
    case = experts(tokens, device, swiglu_limit=3.0)
    clean = checked(twin(case))
    case.x[0, 5] = torch.nan
    result = case.run()
    assert result[0].isnan().all() and same_bits(result[1:], clean[1:])


@both_paths
def test_experts_and_tokens_past_two_gigabytes(device, tokens):
    case = experts(tokens, device)
    case.topk_ids[-1, 0] = 3
    near = checked(twin(case))
    for field, change in (("w13", lambda pair: (far(pair[0]), pair[1])), ("w2", lambda pair: tuple(map(far, pair)))):
        assert same_bits(twin(replace(case, **{field: change(getattr(case, field))})).run(), near)
    assert same_bits(replace(case, x=far(case.x), output=unguarded(far(case.x))).run(), near)


@both_paths
def test_views_with_gaps_and_an_output_that_is_x(device, tokens):
    case = experts(tokens, device)
    plain = checked(twin(case))
    case.x, case.topk_ids, case.topk_weights = (
        padded(each, 0, 8) for each in (case.x, case.topk_ids, case.topk_weights)
    )
    case.w13, case.w2 = ((padded(values, 1, 16), scales.mT.contiguous().mT) for values, scales in (case.w13, case.w2))
    assert same_bits(checked(case), plain)
    assert same_bits(twin(replace(case, x=case.x.T.contiguous().T)).run(), plain)
    assert replace(case, output=unguarded(case.x)).run() is case.x
    assert same_bits(case.x, plain)


@pytest.mark.parametrize("tokens", [16, 150, on_gpu(5000)])
def test_the_same_call_gives_the_same_bits(device, tokens):
    case = experts(tokens, device, crowded=True)
    first = checked(case)
    assert all(same_bits(twin(case).run(), first) for _ in range(10 if device.type == "cuda" else 1))


@every_form(["fp8", "mxfp4", "nvfp4", "bf16"], "fp8")
def test_a_tokens_bits_do_not_follow_the_batch_when_asked(device, setenv, name):
    setenv(BATCH_INVARIANT=1)
    shape = (3000, 16, 4, 1024, 256) if device.type == "cuda" else (150, 4, 2, 128, 128)
    case = testing.moe(*shape, device, EXPERT_FORMS[name])
    whole = checked(case)
    for part in (slice(1), slice(5, 21), slice(100, 117), slice(70, 140)):
        alone = sm12x_gemm.moe(case.x[part], case.w13, case.w2, case.topk_ids[part], case.topk_weights[part])
        assert same_bits(alone, whole[part])


@pytest.mark.parametrize("tokens", [FEW, MANY, 150])
def test_scratch_has_the_size_that_the_docs_give(device, monkeypatch, tokens):
    case, sizes, empty = experts(tokens, device), [], torch.empty
    case.run()
    monkeypatch.setattr(torch, "empty", lambda size, **options: sizes.append(size) or empty(size, **options))
    case.run()
    slots, hidden, width = 2 * tokens, 128, 128
    least, more = (2 * slots * width, 0) if tokens <= 16 else (2 * slots * (width + hidden), 24 * slots)
    assert len(sizes) == 1 and least <= sizes[0] <= least + more + 2048


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("pdl", [0, 1])
def test_a_graph_replays_with_new_routing(device, setenv, tokens, pdl):
    setenv(PDL=pdl)
    case, graph, random = experts(tokens, device), torch.cuda.CUDAGraph(), Random(device, 1)
    with torch.cuda.graph(graph):
        case.run()
    for low, high in ((0, 4), (-1, 0), (3, 4), (-2, 6)):
        case.topk_ids.copy_(random.integers(low, high, case.topk_ids.shape))
        case.topk_weights.copy_(random.normal(case.topk_weights.shape).abs())
        case.output.poison()
        graph.replay()
        case.check()
