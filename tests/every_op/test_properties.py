"""Seeded random shapes, layouts, strides and groupings.

The CPU draws only what is a launch argument, so that it compiles little. A GPU draws the rest as well.
"""

import gc
import random
import weakref
from itertools import pairwise

import pytest
import torch
from calls import INT_MAX, INT_MIN, K, N, fill, int32, on_gpu, padded, with_part

import sm12x_gemm
from sm12x_gemm import reference, testing
from sm12x_gemm.base.formats import ScaleFormat
from sm12x_gemm.core import runtime
from sm12x_gemm.testing import FORMATS, Guarded, Random, same_bits
from sm12x_gemm.testing.checker import is_poison

pytest_plugins = "call_fixtures"


def seeds(on_cpu, in_all):
    return pytest.mark.parametrize("seed", [*range(on_cpu), *map(on_gpu, range(on_cpu, in_all))])


def size(draw, most):
    """Small sizes, and those beside a power of two, are the likely ones."""
    return min(
        most, draw.choice([draw.randint(0, 3), draw.randint(0, most), 2 ** draw.randint(3, 9) + draw.randint(-1, 1)])
    )


@seeds(6, 48)
def test_gemms(device, verify, setenv, settings, seed):
    draw, wide = random.Random(seed), seed >= 6
    setenv(KERNEL=("stream", "tile")[seed % 2], NUM_SMS=draw.choice([None, 1, 2, 7]))
    if not wide or draw.random() < 0.5:
        setenv(SPLIT=1, TILE=draw.choice(["64x128", "128x96"][: 1 + wide]) if seed % 2 else None)
    grouping = ("dense", "masked", "contiguous")[seed // 2 % 3]
    n, k = (draw.randint(1, 700), 32 * draw.randint(1, 70)) if wide else (N, K)
    shared = {"n": n, "k": k, "device": device}
    if wide:
        shared["formats"] = FORMATS[draw.choice(list(FORMATS))]
        shared["dtype"] = draw.choice([torch.bfloat16, torch.float16, torch.float32])
        settings.set_mk_alignment_for_contiguous_layout(draw.choice([16, 32, 64, 128]))
    psum = wide and draw.random() < 0.5
    for _ in range(4):
        options = shared | {"layout": draw.choice(["row", "mn", "strided"]), "gap": 8 * draw.randint(0, 3)}
        options["seed"] = draw.getrandbits(32)
        counts = [size(draw, 300 if wide else 70) for _ in range(draw.randint(1, 5))]
        if grouping == "dense":
            case = testing.dense(1 + sum(counts), **options)
        elif grouping == "masked":
            case = testing.masked(counts, 1 + max(counts), **options)
        else:
            case = testing.contiguous(counts, psum=psum, spare_rows=128, **options)
        if isinstance(case.a, tuple):
            case.a, case.b = (
                with_part(x, 0, lambda x: padded(x, -2, 16 * draw.randint(0, 2))) for x in (case.a, case.b)
            )
        verify(case)


@seeds(4, 28)
def test_logits(device, verify, setenv, seed):
    draw, wide = random.Random(seed), seed >= 4
    setenv(NUM_SMS=draw.choice([None, 1, 2, 7]))
    shared = {"device": device, "logits_dtype": torch.float32}
    page, next_n = (draw.choice([32, 64, 128, 256]), draw.randint(1, 6)) if wide else (64, 1 + seed // 2)
    if wide:
        shared |= {"heads": 8 * draw.randint(1, 16), "head_dim": draw.choice([32, 64, 128])}
        shared |= {"kind": draw.choice(["e4m3", "e2m1"]), "logits_dtype": draw.choice([torch.float32, torch.bfloat16])}
    for _ in range(4):
        options = shared | {"clean_logits": draw.random() < 0.5, "seed": draw.getrandbits(32)}
        rows, width = draw.randint(1, 9), 1 + size(draw, 1200)
        if seed % 2:
            lengths = [size(draw, width) for _ in range(rows)]
            options |= {"flat_lengths": draw.random() < 0.5, "page_gap": 16 * draw.randint(0, 40)}
            case, rows = testing.paged(lengths, page=page, next_n=next_n, width=width, **options), rows * next_n
        else:
            starts = [size(draw, width) for _ in range(rows)]
            ends, keys = [start + size(draw, width) - 1 for start in starts], width
            if draw.random() < 0.4:
                width = 1 + size(draw, width)
                options |= {"max_seqlen_k": width, "clean_logits": False}
            case = testing.ragged(starts, ends, keys, **options)
        out = Guarded((rows, width), shared["logits_dtype"], device, gap=-width % 8 + 8 * draw.randint(0, 2))
        case.options["out"] = out.tensor
        verify(case)
        out.check()


@seeds(1, 12)
def test_einsum_prenorm_and_quantiser(device, verify, kernel, seed):
    draw, wide = random.Random(seed), seed >= 1
    n, k = (draw.randint(1, 700), 32 * draw.randint(1, 70)) if wide else (N, K)
    for _ in range(3):
        rows, data = 1 + size(draw, 300 if wide else 7), draw.getrandbits(32)
        case = testing.einsum(rows, 3, n, k, device, token_major=draw.random() < 0.5, seed=data)
        case.output = Guarded(case.d.shape, case.d.dtype, device, gap=8 * draw.randint(0, 3))
        verify(case)
        splits = draw.choice([None, 1, draw.randint(2, 40)])
        case = testing.prenorm(rows, *((1 + n % 128, k) if wide else (24, 704)), device, splits, seed=data)
        case.a = padded(case.a, 0, 8 * draw.randint(0, 2))
        verify(case)
        x = Random(device, data).normal((rows, 1 + size(draw, 3000) if wide else K), torch.bfloat16)
        options = draw.choice([(False,), (True, 32), (True, 128, True)]) if wide else (False,)
        quantised = sm12x_gemm.per_token_cast_to_fp8(padded(x, 0, 8 * draw.randint(0, 2)), *options)
        assert all(map(same_bits, quantised, reference.per_token_cast_to_fp8(x, *options)))


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [(128, 128, 128, 128), (32, 32, 128, 32), (32, 128, 32, 128)], ids=str)
def test_the_rarer_scale_blocks(device, verify, kernel, blocks):
    formats = testing.Formats(ScaleFormat("f32", *blocks[:2]), ScaleFormat("f32", *blocks[2:]))
    verify(testing.dense(150, N, K, device, formats))


# ---- Counts, indices, lengths and schedules of any value


def scramble(draw, tensor, usual):
    """Fills an int32 tensor with values in and around `usual`, and with the extremes."""
    choices = [INT_MIN, INT_MAX, -1, usual, None, None, None, None]
    values = [draw.randrange(usual) if x is None else x for x in draw.choices(choices, k=tensor.numel())]
    tensor.copy_(int32(values, tensor.device).view(tensor.shape))


@seeds(1, 16)
@pytest.mark.parametrize("grouping", ["masked", "index", "psum"])
def test_any_grouping_writes_whole_right_rows_or_nothing(device, kernel, grouping, seed):
    draw = random.Random(seed)
    if grouping == "masked":
        case, usual = testing.masked([70] * 5, 70, N, K, device, expected_m=13), 70
    else:
        case = testing.contiguous([128] * 5, N, K, device, psum=grouping == "psum")
        usual = 640 if grouping == "psum" else 5
    for part in (*case.a, *case.b):
        fill(part)
    written = 0
    for _ in range(3):
        scramble(draw, case.after[0], usual)
        case.output.poison()
        case.run()
        case.output.check()
        right = (case.d == K).all(-1)
        assert (right | is_poison(case.d).all(-1)).all()
        written += right.sum()
    assert written


@seeds(2, 32)
def test_any_ranges_lengths_pages_and_schedule_give_the_references_logits(device, verify, seed):
    draw = random.Random(seed)
    ragged = testing.ragged([0] * 9, [700] * 9, 700, device)
    paged = testing.paged([640] * 5, device, flat_lengths=bool(seed % 2), clean_logits=True)
    lengths, table, schedule, _ = paged.after
    # The page that holds only NaN is left out: named by the table, it would make the reference NaN too.
    paged.kv = paged.kv[table.flatten().long()]
    for tensor, usual in (*((bounds, 700) for bounds in ragged.after), (lengths, 640), (table, 50), (schedule, 5)):
        scramble(draw, tensor, usual)
    for case, shape in ((ragged, (9, 700)), (paged, (5, 640))):
        out = Guarded(shape, torch.float32, device, gap=4)
        case.options["out"] = out.tensor
        verify(case)
        out.check()


# ---- Growth


def test_calls_keep_no_tensor_and_a_bounded_number_of_plans(device, monkeypatch):
    monkeypatch.setattr(runtime, "MAX_REMEMBERED", 3)
    tensors = []
    for m in range(1, 9):
        case = testing.dense(m, N, K, device)
        case.run()
        tensors += map(weakref.ref, (*case.a, *case.b, case.d))
        assert 1 <= len(runtime.prepared) <= 3 and 1 <= len(runtime.placed) <= 3
    del case
    gc.collect()
    assert not [tensor for tensor in tensors if tensor() is not None]


def least_time(case):
    """The least of many, as other test workers may use the GPU meanwhile."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        case.run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(41)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events))


# How much more work the larger call has, and a call with that much. Those that wait on memory outgrow the H100's L2.
GROWTH = {
    "decode": (10, lambda device, x: testing.dense(16, 7168 * x, 16384, device)),
    "prefill": (10, lambda device, x: testing.dense(4096 * x, 4096, 7168, device)),
    "masked": (10, lambda device, x: testing.masked([4] * 32 * x, 8, 7168, 2048, device)),
    "contiguous": (10, lambda device, x: testing.contiguous([2048 * x] * 8, 7168, 2048, device)),
    "prenorm": (10, lambda device, x: testing.prenorm(4096 * x, 24, 16384, device)),
    "ragged": (10, lambda device, x: testing.ragged([0] * 2048, [8192 * x] * 2048, 8192 * x, device)),
    "paged, longer": (10, lambda device, x: testing.paged([8192 * x] * 64, device)),
    "paged, more requests": (10, lambda device, x: testing.paged([8192] * 64 * x, device)),
    "paged, two long requests": (2, lambda device, x: testing.paged([2**20] * x, device, next_n=2)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", GROWTH)
def test_time_grows_no_faster_than_the_work(device, name):
    factor, make = GROWTH[name]
    # A long kernel meets the power limit, which lowers the clock.
    assert least_time(make(device, factor)) < 1.4 * factor * least_time(make(device, 1))
