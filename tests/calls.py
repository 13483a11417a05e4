"""What the tests of the public calls share."""

import copy
from types import SimpleNamespace

import pytest
import torch

from sm12x_gemm import reference, testing
from sm12x_gemm.base.encoding import FP8
from sm12x_gemm.testing import FORMATS, GemmCase, Guarded

# N and K are compiled in, so most tests share these. N ends inside a scale block and inside any tile. K ends inside
# a scale block, needs a second word of packed scales, and has more blocks than an SM12x ring has stages.
N, K = 200, 672
ROWS = {"stream": 13, "tile": 150}
SMALL = testing.Sizes(N, K, ROWS["stream"], ROWS["tile"], keys=700)
INT_MAX, INT_MIN = 2**31 - 1, -(2**31)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def some_on_cpu(values, on_cpu):
    """Parameters for a test that takes all the values on a GPU, and those in `on_cpu` on the CPU too."""
    assert set(on_cpu) <= set(values)
    return [value if value in on_cpu else on_gpu(value) for value in values]


def formats(*on_cpu):
    """Every storage format on a GPU, and the named ones on the CPU too."""
    return pytest.mark.parametrize("name", some_on_cpu(FORMATS, on_cpu))


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def fill(x, value=1.0):
    """Sets every element but the NaN of padding."""
    return x.copy_(torch.where(x.float().isnan(), torch.nan, value))


def cache_parts(cache):
    keys, scales = reference.split_pages(cache)
    return keys.view(FP8), scales.view(torch.float32)


def make_ones(case):
    """Sets an FP8 case's values, scales and weights to 1."""
    if isinstance(case, GemmCase):
        parts = (*case.a, *case.b)
        case.output.poison()
    else:
        parts = (case.q[0], case.weights, *(case.kv if isinstance(case.kv, tuple) else cache_parts(case.kv)))
    for part in parts:
        fill(part)
    return case


def padded(x, dim, extra):
    """A copy of x whose stride along `dim` is `extra` elements longer than it need be, with NaN in the gaps."""
    dim %= x.dim()
    strides = list(x.contiguous().stride())
    strides[dim] = x.shape[dim + 1 :].numel() + extra
    for outer in reversed(range(dim)):
        strides[outer] = strides[outer + 1] * x.shape[outer + 1]
    return Guarded((strides[0] * len(x),), x.dtype, x.device).tensor.as_strided(x.shape, strides).copy_(x)


def shifted(x):
    """A copy of x that starts one element past an aligned address."""
    return Guarded(x.shape, x.dtype, x.device, offset=1).tensor.copy_(x)


def far(x, dim=0):
    """A copy of x whose last slice along `dim` starts past byte 2^31, or 2^32 on the CPU, where gaps cost nothing."""
    x = x.movedim(dim, 0)
    reach = (2**31 if x.is_cuda else 2**32) // x.element_size()
    stride = (reach // (len(x) - 1) // 256 + 1) * 256
    return x.new_empty_strided(x.shape, (stride, *x[0].contiguous().stride())).copy_(x).movedim(0, dim)


def unguarded(d):
    """In place of a case's output, for a view of the test's own making."""
    return SimpleNamespace(tensor=d, storage=d, check=lambda: None)


def with_part(pair, index, change):
    return tuple(change(part) if at == index else part for at, part in enumerate(pair))


def same_outputs(case, other):
    return all(map(testing.same_bits, case.outputs(), other.outputs()))


def twin(case):
    """The same call on the same inputs, with poisoned outputs of its own where the caller supplies them."""
    made = copy.copy(case)
    for name, guarded in vars(case).items():
        if isinstance(guarded, Guarded):
            setattr(made, name, Guarded(guarded.tensor.shape, guarded.tensor.dtype, guarded.tensor.device))
    return made


def every_sample(sizes):
    """Runs the test for each operation's samples. Its argument `make` takes a device and gives the case."""
    samples = testing.samples(sizes)
    return pytest.mark.parametrize("make", samples.values(), ids=samples)


def each_call(sizes):
    """Like every_sample, with only the first sample of those whose names agree up to the first comma."""
    first = {}
    for name, make in testing.samples(sizes).items():
        first.setdefault(name.partition(",")[0], pytest.param(make, id=name))
    return pytest.mark.parametrize("make", first.values())


# A small call of each kernel family and scheduler. Every element of each result is specified, or left alone.
FAMILIES = {
    "decode": lambda device, **more: testing.dense(5, 1024, 2048, device, **more),
    "narrow": lambda device, **more: testing.dense(64, 256, 7168, device, **more),
    "prefill": lambda device, **more: testing.dense(600, 1024, 2048, device, FORMATS["packed-float32"], **more),
    "masked": lambda device, **more: testing.masked([0, 3, 130, 200], 256, 512, 1024, device, expected_m=96, **more),
    "contiguous": lambda device, **more: testing.contiguous([1, 0, 2, 1], 512, 1024, device, FORMATS["mxfp4"], **more),
    "prenorm": lambda device, **more: testing.prenorm(16, 24, 4096, device, 4, **more),
    "ragged": lambda device, **more: testing.ragged([0] * 40, range(985, 1025), 1024, device, **more),
    "paged": lambda device, **more: testing.paged([4096, 64, 1024], device, next_n=2, clean_logits=True, **more),
}
