"""Every call inside torch.compile(fullgraph=True), with one graph for every M."""

from types import SimpleNamespace

import pytest
import torch
from calls import some_on_cpu, twin
from torch._dynamo.testing import CompileCounterWithBackend

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.core import runtime
from sm12x_gemm.testing import BF16, FORMATS

N, K = 192, 256
# Neither is 0, 1 or another size of any argument, which torch would specialise on.
ROWS = (5, 11)


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def compiled(request):
    """compiled(function) compiles it once for the test, which fails if a call needs a second graph."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(request.param)
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield lambda function: torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    assert counter.frame_count


# Forms of the calls that no sample has.
CASES = {
    "dense with c and a recipe": lambda m, device: testing.dense(m, N, K, device, FORMATS["mxfp8"], accumulate=True),
    "masked bf16": lambda m, device: testing.masked([m, 0, m - 1], m, N, K, device, BF16),
    "contiguous": lambda m, device: testing.contiguous([3, 0, m], N, K, device, spare_rows=128 * m),
    "contiguous bf16": lambda m, device: testing.contiguous([m, 2], N, K, device, BF16, psum=True, spare_rows=128 * m),
    "prenorm": lambda m, device: testing.prenorm(m, 24, K, device, splits=m // 2),
    "ragged with a width": lambda m, device: testing.ragged([3] * m, [7 * m] * m, 8 * m, device, max_seqlen_k=7 * m),
    "paged": lambda m, device: testing.paged([70] * m, device, next_n=2, width=30 * m),
}
# The same samples at two sizes. Those with many rows add nothing here, as a graph does not know its kernels.
SAMPLES = [testing.samples(testing.Sizes(N, K, few_rows=m, many_rows=30 + m, keys=100 * m)) for m in (7, 11)]
PAIRS = {name: (make, other) for (name, make), other in zip(SAMPLES[0].items(), SAMPLES[1].values(), strict=True)}

TRACED = [name for name in PAIRS if "37 rows" not in name]
# Another format of a call's arguments is traced as the first is, unless it brings more arguments or another route.
FIRST_OF_EACH_CALL = {name.partition(",")[0]: name for name in reversed(TRACED)}.values()
OTHER_ROUTES = [name for name in TRACED if "a norm" in name] + ["moe, int4", "linear, quantised by row"]


def check_compiled(cases, compiled, launches):
    call = getattr(sm12x_gemm, cases[0].call)
    library = SimpleNamespace(**{cases[0].call: compiled(lambda *args, **kwargs: call(*args, **kwargs))})
    for case in cases:
        launches.clear()
        twin(case).run()
        eager = launches.copy()
        case.run(library)
        assert launches == eager * 2
        case.check(launches[-1])


@pytest.mark.parametrize("name", some_on_cpu(TRACED, [*FIRST_OF_EACH_CALL, *OTHER_ROUTES]))
def test_sample(name, compiled, device, launches):
    check_compiled([make(device) for make in PAIRS[name]], compiled, launches)


@pytest.mark.parametrize("name", CASES)
def test_call(name, compiled, device, launches):
    check_compiled([CASES[name](m, device) for m in ROWS], compiled, launches)


def layer(x, weight, scales):
    """As a model would: the output and the scales' layout are made inside the graph."""
    values, sfa = sm12x_gemm.per_token_cast_to_fp8(x, True)
    d = x.new_empty((x.shape[0], N))
    sm12x_gemm.fp8_gemm_nt((values, sm12x_gemm.get_mn_major_tma_aligned_tensor(sfa)), (weight, scales), d)
    sm12x_gemm.fp8_gemm_nt(sm12x_gemm.per_token_cast_to_fp8(x, True, 128, True), (weight, scales), d, c=d)
    return d * 2


def nn(x, weight, scales):
    d = x.new_empty((x.shape[0], N))
    sm12x_gemm.bf16_gemm_nn(x, weight.bfloat16().T, d)
    return d


def layouts(x, weight, scales):
    sfa = sm12x_gemm.per_token_cast_to_fp8(x, True)[1]
    transformed = sm12x_gemm.transform_sf_into_required_layout(sfa, x.shape[0], K, (1, 128))
    return transformed.view(torch.int32).sum(1) + sm12x_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(sfa)[:, 0]


def schedule(x, weight, scales):
    return sm12x_gemm.get_paged_mqa_logits_metadata((x[:, :1].abs() * 500).int(), 64, sm12x_gemm.get_num_sms())


def casts(x, weight, scales):
    values, rows = sm12x_gemm.per_token_cast_to_fp4(x.view(len(x), 256), True, 32)
    blocks = sm12x_gemm.per_block_cast_to_fp8(weight.view(192, 256).float(), True)[1]
    packed = sm12x_gemm.pack_ue8m0_to_int(sm12x_gemm.ceil_to_ue8m0(rows * blocks[0, 0]))
    return values.int().sum(1) + packed[:, 0] + sm12x_gemm.get_tma_aligned_size(x.shape[0], 4)


def linear(x, weight, scales):
    return sm12x_gemm.linear(x[None], weight, scales, weight[:, 0].float())


@pytest.mark.parametrize("function", [layer, nn, layouts, schedule, casts, linear], ids=lambda each: each.__name__)
def test_same_bits_as_eager(function, compiled, device):
    graph, random = compiled(function), testing.Random(device, 0)
    weight, scales = sm12x_gemm.per_block_cast_to_fp8(random.normal((N, K)), False)
    for m in ROWS:
        x = random.normal((m, K), torch.bfloat16)
        assert testing.same_bits(graph(x, weight, scales), function(x, weight, scales))


def test_eager_calls_skip_the_dispatcher(device, launches, monkeypatch):
    case = testing.dense(5, N, K, device)
    monkeypatch.setattr(torch.ops.sm12x_gemm.gemm.default, "_op", None)
    case.run()
    assert len(launches) == 1


@pytest.mark.parametrize("function", [schedule, pytest.param(layouts, marks=pytest.mark.gpu)])
def test_as_the_first_call_of_a_process(function, compiled, device, monkeypatch):
    """These need facts about the GPU while they are traced, and the driver cannot be traced."""
    x, graph = testing.Random(device, 0).normal((5, K), torch.bfloat16), compiled(function)
    expected, opened = function(x, None, None), runtime.runtime_for(device).device
    monkeypatch.setattr(runtime, "runtimes", {})
    monkeypatch.setattr(runtime, "Device", torch.compiler.disable(lambda index: opened))
    assert testing.same_bits(graph(x, None, None), expected)
