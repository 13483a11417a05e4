"""expert_block: routings, formats, plans, padding, ties and bits."""

from dataclasses import replace

import pytest
import torch
from calls import int32, on_gpu, padded, same_outputs, twin, unguarded
from layer_calls import FEW, MANY, both_paths, checked

import sm12x_gemm
from sm12x_gemm import Router, reference, testing
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import manifest, planner, runtime, stored, survey
from sm12x_gemm.ops.expert_block import routes
from sm12x_gemm.testing import Random, same_bits
from sm12x_gemm.weights.schemes import SCHEMES

pytest_plugins = "call_fixtures"

every_size = pytest.mark.parametrize("tokens", [1, FEW, MANY])
DEEPSEEK = {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5}


def whole(tokens, device, **changes):
    """The block that most tests share, so that they share kernels: top-2 of 12 experts in groups, and all the parts."""
    parts = {"shared_width": 64, "gated": True, "norm": True, "biases": ("choice_bias",), "routing": DEEPSEEK}
    return testing.expert_block(tokens, 12, 2, 128, 128, device, **parts | changes)


def choices(logits, device, top_k, **routing):
    """The ids and weights for rows of logits, from a router that copies the tokens. The reference must agree."""
    logits = torch.tensor(logits, device=device).bfloat16()
    case = testing.expert_block(len(logits), 12, top_k, 128, 128, device)
    case.x.zero_()[:, :12] = logits
    case.router = Router(torch.eye(12, 128, device=device).bfloat16(), top_k, **routing)
    other = twin(case)
    case.run(), other.run(reference)
    assert torch.equal(case.ids.tensor, other.ids.tensor)
    torch.testing.assert_close(case.weights.tensor, other.weights.tensor, rtol=2e-5, atol=0)
    return case.ids.tensor.tolist(), case.weights.tensor.cpu()


@pytest.mark.parametrize(("tokens", "most"), [(0, 0), (1, 3), (FEW, 3), (13, 3), (MANY, 9)])
def test_a_whole_block_and_its_launches(device, launches, tokens, most):
    checked(whole(tokens, device))
    assert len(launches) <= most


@both_paths
def test_choices_and_normed_tokens_are_written_only_if_asked(device, tokens):
    case = whole(tokens, device)
    full, normed = checked(case), torch.empty_like(case.x)
    arguments = case.x, case.router, case.w13, case.w2
    assert same_bits(sm12x_gemm.expert_block(*arguments, norm=replace(case.norm, out=normed), **case.options), full)
    torch.testing.assert_close(normed, reference.stages.normed(case.x, case.norm), rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "biases", "routing"),
    [
        (MANY, 70, 5, ("bias",), {"renormalize": False}),
        (MANY, 70, 5, ("choice_bias",), {"scoring": "sqrtsoftplus", "groups": 5, "top_groups": 2}),
        *(
            on_gpu(tokens, *router)
            for tokens in (1, 5, 16, 300)
            for router in (
                (256, 8, ("choice_bias",), {"scoring": "sigmoid", "groups": 8, "top_groups": 4}),
                (160, 6, (), {"groups": 8, "top_groups": 3, "renormalize": False}),
                (64, 6, ("choice_bias", "bias"), {}),
                (384, 6, ("choice_bias",), {"scoring": "sqrtsoftplus", "scale": 1.5}),
                (1024, 32, (), {"scoring": "sigmoid", "renormalize": False}),
                (3, 3, (), {}),
            )
        ),
    ],
)
def test_routings(device, tokens, experts, top_k, biases, routing):
    checked(testing.expert_block(tokens, experts, top_k, 32, 32, device, biases=biases, routing=routing))


@pytest.mark.parametrize("repeats", [1, 7])
def test_the_lower_expert_wins_a_tie_and_the_best_comes_first(device, repeats):
    rows = [[0.0] * 12, [1, 0, 0, 2, 0, 0, 1, 0, 0, 0, 0, 1], [-9, -9, -0.0, *[-9] * 8, 0.0]]
    ids, weights = choices(rows * repeats, device, 2)
    assert ids == [[0, 1], [3, 0], [2, 11]] * repeats
    torch.testing.assert_close(weights[:2], torch.tensor([[0.5, 0.5], [0.7310586, 0.2689414]]))


def test_logits_that_differ_in_their_last_bit(device):
    bias = torch.ones(12, device=device)
    bias[7] = torch.nextafter(bias[7], bias[7] + 1)
    assert choices([[0.0] * 12] * FEW, device, 2, bias=bias)[0] == [[7, 0]] * FEW


def test_groups_count_by_their_best_two_and_the_bias_only_chooses(device):
    bias = torch.zeros(12, device=device)
    bias[10] = 0.125
    # The best expert lies in the first group, whose second is poor. The second and third groups tie.
    ids, weights = choices([[9, -9, -9, 1, 1, 0, 1, 1, 0, 1, 1, 0]] * FEW, device, 2, choice_bias=bias, **DEEPSEEK)
    assert ids == [[10, 3]] * FEW and weights.tolist() == [[1.25, 1.25]] * FEW


@pytest.mark.parametrize("tokens", [on_gpu(1), FEW, on_gpu(MANY)])
def test_a_table_chooses_and_skips_what_it_lacks(device, tokens):
    table = int32([[3, 3], [11, 0], [12, 5], [-1, -2]], device)
    routing = {"scoring": "sqrtsoftplus", "table": table}
    token_ids = torch.tensor([1, 2**32 + 1, 2, 0, 3, -1, 4] * 3, device=device)[:tokens]
    case = testing.expert_block(tokens, 12, 2, 128, 128, device, routing=routing, token_ids=token_ids)
    checked(case)
    assert case.ids.tensor[:3].tolist() == [[11, 0], [-1, -1], [-1, 5]][:tokens]


@pytest.mark.parametrize("tokens", [on_gpu(1), FEW, on_gpu(16), on_gpu(MANY), on_gpu(700)])
@pytest.mark.parametrize(
    ("name", "shared", "more"),
    [
        ("nvfp4", "bf16", {"activation": "relu2", "router_dtype": torch.float32}),
        on_gpu("mxfp4", "fp8", {"activation": "swigluoai", "bias": torch.bfloat16}),
        on_gpu("int4-32-zeros", "int8-rows", {"dtype": torch.float16}),
        on_gpu("fp8", "fp8", {"quantize_input": "prefill", "swiglu_limit": 2.0}),
        on_gpu("bf16", "nvfp4", {}),
        on_gpu("nvfp4", "nvfp4", {"quantize_input": "prefill"}),
    ],
)
def test_the_shared_expert_has_a_format_and_a_width_of_its_own(device, tokens, name, shared, more):
    forms = {"form": SCHEMES[name], "shared_form": SCHEMES[shared], "shared_width": 416}
    checked(testing.expert_block(tokens, 4, 2, 160, 96, device, norm=True, **forms, **more))


def test_a_shared_expert_beyond_the_crossing(device):
    forms = {"form": SCHEMES["fp8"], "shared_form": SCHEMES["fp8"], "shared_width": 416}
    checked(testing.expert_block(200, 4, 2, 160, 96, device, norm=True, quantize_input="prefill", **forms))


@pytest.mark.parametrize("tokens", [on_gpu(FEW), on_gpu(700)])
def test_quantised_tokens(device, tokens):
    checked(whole(tokens, device, quantize_input=True))


@pytest.mark.parametrize("tokens", [13, on_gpu(2), on_gpu(4)])
def test_both_kinds_of_second_half(device, monkeypatch, launches, tokens):
    problems, case = [], whole(tokens, device, padding=torch.arange(tokens, device=device) == 1)
    monkeypatch.setattr(manifest, "record", problems.append)
    case.run()
    down = next(each for each in problems if each.kind == "block_half" and not each.activation)
    gpu, usual = runtime.runtime_for(device).gpu, launches[-1]
    other = next(plan for plan in planner.possible(down, gpu) if plan.kernel != usual.kernel)
    with planner.forced(other):
        checked(twin(case))
    assert launches[-1] == other


@both_paths
def test_ranks_that_share_the_experts_add_up(device, tokens):
    case = whole(tokens, device)
    together, total = checked(case).float(), 0
    for first in (0, 6):
        local = torch.arange(12, dtype=torch.int32, device=device).roll(first)
        halves = (
            tuple(part.view(torch.uint8).roll(-first, 0).view(part.dtype) for part in each)
            for each in (case.w13, case.w2)
        )
        rank = twin(replace(case, **dict(zip(("w13", "w2"), halves, strict=True))))
        rank.options = {"expert_map": local.where(local < 6, -1), "shared": case.options["shared"]}
        total += checked(rank).float()
    nowhere = twin(replace(case, options=case.options | {"expert_map": int32([-1] * 12, device)}))
    assert (total - checked(nowhere) - together).norm() < 0.01 * together.norm()


@every_size
def test_padding_and_nan_reach_no_other_row(device, tokens):
    case = whole(tokens, device)
    clean = checked(twin(case))
    case.x[0, 5], case.x[2:3] = torch.nan, torch.inf
    spoilt = twin(case).run()
    assert spoilt[0].isnan().all() and same_bits(spoilt[1::2], clean[1::2])
    case.options["padding"] = torch.arange(tokens, device=device) % 2 == 0
    result = case.run()
    assert same_bits(result[1::2], clean[1::2]) and not result[::2].any()
    assert (case.ids.tensor[::2] == -1).all() and not case.weights.tensor[::2].any()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [FEW, 13])
def test_blocks_that_choose_for_themselves_agree_with_those_that_wait(device, monkeypatch, tokens):
    """The simulator runs blocks backwards, so there they always choose for themselves."""
    case = whole(tokens, device)
    checked(case)
    monkeypatch.setattr(routes, "PATIENCE", 0)
    runtime.prepared.clear()
    assert same_bits(twin(case).run(), case.output.tensor)
    runtime.prepared.clear()


@both_paths
def test_views_with_gaps_and_an_output_that_is_x(device, tokens):
    case = whole(tokens, device)
    plain = checked(twin(case))
    case.x, case.norm = padded(case.x, 0, 8), replace(case.norm, residual=padded(case.norm.residual, 0, 16))
    case.router = replace(case.router, weight=padded(case.router.weight, 0, 24))
    assert same_bits(checked(case), plain)
    assert same_bits(replace(case, output=unguarded(case.x)).run(), plain)


@pytest.mark.gpu
def test_a_tokens_bits_do_not_follow_the_batch_when_asked(device, setenv):
    setenv(BATCH_INVARIANT=1)
    case = testing.expert_block(300, 16, 4, 1024, 256, device, shared_width=256, gated=True)
    together = checked(case)
    for part in (slice(1), slice(5, 21), slice(70, 140)):
        alone = sm12x_gemm.expert_block(case.x[part], case.router, case.w13, case.w2, **case.options)
        assert same_bits(alone, together[part])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 4, 7, 16, 40])
@pytest.mark.parametrize("hidden", [2048, 7168])
def test_a_graph_replays_with_new_tokens_and_the_same_bits(device, setenv, tokens, hidden):
    setenv(PDL=1)
    parts = {"shared_width": 256, "gated": True, "norm": True, "biases": ("choice_bias",), "routing": DEEPSEEK}
    case = testing.expert_block(tokens, 64, 8, hidden, 256, device, **parts)
    twins, graph, random = [twin(case) for _ in range(8)], torch.cuda.CUDAGraph(), Random(device, 7)
    case.run()
    with torch.cuda.graph(graph):
        for each in (*twins, case):
            each.run()
    for _ in range(3):
        case.x.copy_(random.normal(case.x.shape))
        graph.replay()
        case.check()
        assert all(same_outputs(case, each) for each in twins)


def test_a_survey_tells_the_problems_of_every_size_and_a_file_can_hold_them():
    def problems(tokens, **more):
        return set(survey.problems_of(whole(tokens, "cpu", **more).bound(), GPUS["rtx-pro-6000"]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(runtime.runtimes, torch.device("cpu"), None)
        every, few = problems(1), problems(1, decode_only=True)
        assert every == problems(300) and few < every
    assert {stored.problem_from_json(stored.problem_to_json(problem)) for problem in every} == every
    assert not any(problem.unmet_requirement() for problem in every)
    assert sorted(problem.kind for problem in few) == ["block_half", "block_half", "block_router"]
