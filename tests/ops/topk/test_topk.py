"""indexer_topk."""

import math

import pytest
import torch
from calls import INT_MAX, INT_MIN, far, int32, on_gpu, padded, shifted

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner
from sm12x_gemm.ops.topk.plan import TopkPlan
from sm12x_gemm.ops.topk.problem import TopkProblem
from sm12x_gemm.testing import Mismatch, Random

pytest_plugins = "call_fixtures"

ON_CPU = (TopkPlan(warps=32, blocks=1), TopkPlan(warps=16, blocks=2))
EVERY_PLAN = planner.possible(TopkProblem(), GPUS["h100"])
SPECIAL = [math.nan, -math.nan, -math.inf, -3e38, -1.0, -1e-45, -0.0, 0.0, 1e-45, 1.0, 3e38, math.inf]


def kinds_of_scores(random, width):
    """A row of each."""
    normal, columns = random.normal((width,)), torch.arange(width, device=random.device)
    special = torch.tensor(SPECIAL, device=random.device)
    return {
        "normal": normal,
        "close": 10 + 1e-5 * normal,
        "few values": normal.round(),
        "negative": -normal.abs().bfloat16().float(),
        "rising": columns.float(),
        "any bits": random.integers(INT_MIN, INT_MAX, (width,)).view(torch.float32),
        "special": special[random.integers(0, len(SPECIAL), (width,))],
        "both zeros": special[random.integers(5, 8, (width,))],
        "mostly NaN": torch.where(columns % 97 == 5, -math.inf, special[columns % 2]),
    }


@pytest.mark.parametrize("plan", [plan if plan in ON_CPU else on_gpu(plan) for plan in EVERY_PLAN], ids=repr)
@pytest.mark.parametrize(("width", "k"), [(3001, 700), (35_003, 2048), on_gpu(13_000, 1), on_gpu(300_007, 4096)])
def test_every_kind_of_scores(device, verify, plan, width, k):
    rows = list(kinds_of_scores(Random(device), width).values())
    case = testing.topk([width] * len(rows), k, device)
    case.scores = torch.stack(rows)
    with planner.forced(plan):
        assert verify(case) == plan


@pytest.mark.parametrize("k", [1, 100, on_gpu(4096), on_gpu(65536)])
def test_lengths_around_k_and_starts(device, verify, k):
    lengths = [0, 1, k - 1, k, k + 1, k + 33, 2 * k + 1000]
    verify(testing.topk(lengths, k, device, starts=[3, 0, 1, 2, 7, 130, 5]))


@pytest.mark.parametrize("library", [sm12x_gemm, reference], ids=["kernel", "reference"])
def test_a_range_is_cut_at_both_ends(device, library):
    ranges = {(-2, 4): [0, 1], (-2, 5): [0, 2], (-2, 3): [0, -1], (-4, 4): [-1, -1], (-1, 9): [2, 3], (3, 4): [0, -1]}
    ranges |= {(INT_MIN, INT_MAX): [-1, -1], (-3, INT_MAX): [2, 3], (-1, INT_MIN): [-1, -1], (2, -1): [-1, -1]}
    scores = torch.tensor([2.0, 1, 3, 4], device=device).expand(len(ranges), 4)
    starts, lengths = int32(list(ranges), device).T
    assert library.indexer_topk(scores, lengths, 2, starts=starts).tolist() == list(ranges.values())


def test_any_ranges(device, verify):
    values = [INT_MIN, -1, 0, 150, 299, 300, INT_MAX]
    case = testing.topk([300] * len(values) ** 2, 20, device)
    case.starts, case.lengths = torch.cartesian_prod(*[int32(values, device)] * 2).T
    verify(case)


def test_strided_arguments(device, verify):
    case = testing.topk([500, 90, 333], 50, device, starts=[0, 9, 1])
    case.lengths, case.starts = padded(case.lengths, 0, 1), padded(case.starts, 0, 2)
    for change in (shifted, far):
        case.scores = change(case.scores)
        verify(case)


def test_only_the_ranges_of_long_rows_are_read(simulated, watching, verify):
    case = testing.topk([64, 700], 64, simulated, starts=[0, 30], width=5000)
    with watching(case.scores) as reads:
        verify(case)
    assert torch.stack(reads).any(0).nonzero().tolist() == [[1, column] for column in range(30, 730)]


def test_a_block_takes_several_rows_under_a_cap(device, settings, verify):
    settings.set_num_sms(2)
    with planner.forced(ON_CPU[1]):
        verify(testing.topk([17_000, 20, 500, 19_000, 16_385], 64, device))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(1, 5_000_000), (4, 262_144), (64, 163_840), (4096, 32_768)])
def test_replays_follow_new_lengths(device, rows, width):
    case, graph, random = testing.topk([width] * rows, 2048, device), torch.cuda.CUDAGraph(), Random(device)
    with torch.cuda.graph(graph):
        case.run()
    for most in (width, 3000, 20_000, width):
        case.lengths.copy_(random.integers(most // 2, most + 1, (rows,)))
        graph.replay()
        case.check()


def test_nothing_to_do(device, launches):
    scores = torch.zeros((2, 5), device=device)
    assert sm12x_gemm.indexer_topk(scores[:0], int32([], device), 3).shape == (0, 3)
    assert sm12x_gemm.indexer_topk(scores, int32([5, 5], device), 0).shape == (2, 0)
    assert not launches


def test_refusals(device, launches):
    scores, lengths = torch.zeros((2, 50), device=device), int32([50, 50], device)
    out = torch.full((2, 8), -7, dtype=torch.int32, device=device)
    for changes, pattern in (
        ({"scores": scores.bfloat16()}, "scores is torch.bfloat16"),
        ({"scores": scores[0]}, "scores has shape"),
        ({"scores": scores[:, ::2]}, "scores has strides"),
        ({"lengths": lengths.long()}, "lengths is torch.int64"),
        ({"lengths": [50, 50]}, "lengths is a list"),
        ({"starts": lengths[:1]}, "starts has shape"),
        ({"k": 8.0}, "k is a float"),
        ({"k": -1}, "k is -1"),
        ({"k": 65537}, "k is 65537, but must be from 0 to 65536"),
        ({"k": 9}, "out has shape"),
        ({"out": out[:1].expand(2, 8)}, "out has strides"),
        ({"out": scores.view(torch.int32)[:, :8]}, "out overlaps scores"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"indexer_topk: {pattern}"):
            sm12x_gemm.indexer_topk(**{"scores": scores, "lengths": lengths, "k": 8, "out": out} | changes)
    assert not launches and (out == -7).all()


@pytest.mark.parametrize("library", [sm12x_gemm, reference], ids=["kernel", "reference"])
def test_the_order_of_special_values(device, library):
    scores, lengths = torch.tensor([SPECIAL], device=device), int32([len(SPECIAL)], device)
    best_first = [11, 10, 9, 8, 6, 7, 5, 4, 3, 2, 0, 1]
    for k in range(1, 13):
        assert library.indexer_topk(scores, lengths, k)[0].tolist() == sorted(best_first[:k])


def test_the_check_catches_one_wrong_index(device):
    case = testing.topk([300], 20, device)
    case.run(reference)[0, 3] += 1
    with pytest.raises(Mismatch, match=r"\[0, 3\]"):
        case.check()


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
def test_prewarming_covers_every_size(gpu):
    used = {planner.plan(TopkProblem(2**rows, 2**width), gpu) for rows in range(14) for width in range(22)}
    assert used == set(planner.all_plans(TopkProblem(), gpu))


# ---- Faults that users of other kernels have met.


def test_equal_scores_on_each_of_ten_runs(device):
    scores, lengths = torch.zeros((1, 4096), device=device), int32([4096], device)
    for _ in range(10):
        assert sm12x_gemm.indexer_topk(scores, lengths, 2048)[0].tolist() == list(range(2048))


def test_three_finite_scores(device):
    scores = torch.full((1, 1024), -math.inf, device=device)
    scores[0, [600, 800, 1023]] = 1.0
    assert sm12x_gemm.indexer_topk(scores, int32([1024], device), 512)[0].tolist() == [*range(509), 600, 800, 1023]


def test_a_million_rising_scores_on_the_smallest_card(play):
    device, width = play("gb10"), 1 << 20
    scores, lengths = torch.arange(width, dtype=torch.float32, device=device)[None], int32([width], device)
    out = sm12x_gemm.indexer_topk(scores, lengths, 512)
    assert out[0].tolist() == list(range(width - 512, width))
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = sm12x_gemm.indexer_topk(scores, lengths, 512)
        graph.replay()
        assert torch.equal(replayed, out)
