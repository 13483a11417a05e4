"""Seeded random shapes, layouts, strides and groupings.

The CPU draws only what is a launch argument, so that it compiles little. A GPU draws the rest as well.
"""

import random

import pytest
import torch
from calls import K, N, on_gpu, padded, with_part

from sm12x_gemm import testing
from sm12x_gemm.testing import FORMATS, Guarded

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
        setenv(SPLIT=1, TILE=draw.choice(["64x128", "128x128"][: 1 + wide]) if seed % 2 else None)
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
