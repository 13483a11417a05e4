"""Scale layouts and quantisers."""

import pytest
import torch
from calls import on_gpu, padded, shifted
from torch.utils._pytree import tree_leaves

import sm12x_gemm
from sm12x_gemm import reference, utils
from sm12x_gemm.base import encoding
from sm12x_gemm.core import runtime
from sm12x_gemm.testing import Random, same_bits

pytest_plugins = "call_fixtures"


def powers(shape, device):
    return Random(device).integers(100, 140, shape).bitwise_left_shift(23).view(torch.float32)


def test_names_are_at_the_top_level_too():
    assert [name for name in utils.__all__ if getattr(sm12x_gemm, name, None) is not getattr(utils, name)] == []


def test_integer_helpers():
    assert [utils.ceil_div(x, 4) for x in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert utils.align(129, 128) == 256
    assert [utils.get_tma_aligned_size(5, size) for size in (1, 2, 4)] == [16, 8, 8]


def test_ceil_to_ue8m0(device):
    x = torch.tensor([0, 1e-45, 0.75, 1, 1.0000001, -3, 3e38], device=device)
    assert utils.ceil_to_ue8m0(x).tolist() == [2.0**-126, 2.0**-126, 1, 1, 2, 4, 2.0**127]


def test_packing_makes_nan_of_what_it_cannot_hold(device):
    x = torch.tensor([1, 0.5, 2.0**127, 2.0**-127, 1.5, -1, torch.nan, 0], device=device)
    assert utils.pack_ue8m0_to_int(x).view(torch.uint8).tolist() == [127, 126, 254, 0, 255, 255, 255, 0]


@pytest.mark.parametrize(("shape", "strides"), [((5, 6), (1, 8)), ((3, 5, 6), (48, 1, 8)), ((1, 1), (1, 4))])
def test_mn_major(device, shape, strides):
    sf = Random(device).normal(shape)
    moved = utils.get_mn_major_tma_aligned_tensor(sf)
    assert moved.stride() == strides
    assert torch.equal(moved, sf)
    assert utils.get_mn_major_tma_aligned_tensor(moved) is moved


@pytest.mark.parametrize(("shape", "strides"), [((5, 6), (1, 8)), ((3, 5, 6), (16, 1, 8))])
def test_mn_major_packed(device, shape, strides):
    sf = utils.get_mn_major_tma_aligned_tensor(powers(shape, device))
    packed = utils.get_mn_major_tma_aligned_packed_ue8m0_tensor(sf)
    assert (packed.dtype, packed.shape, packed.stride()) == (torch.int32, (*shape[:-1], 2), strides)
    assert torch.equal(encoding.decode_scales(packed)[..., :6], sf.double())
    assert utils.get_mn_major_tma_aligned_packed_ue8m0_tensor(sf[..., :0, :]).shape == (*shape[:-2], 0, 2)


@pytest.mark.parametrize("disabled", [False, True])
@pytest.mark.parametrize(
    ("recipe", "is_sfa", "rows", "depth"),
    [((1, 128, 128), True, 1, 128), ((1, 128, 128), False, 128, 128), ((1, 32), None, 1, 32), ([1, 32, 32], 0, 32, 32)],
)
@pytest.mark.parametrize("groups", [(), (2,)])
def test_transform_follows_the_gpu(device, disabled, recipe, is_sfa, rows, depth, groups):
    sf = powers((*groups, utils.ceil_div(130, rows), 640 // depth), device)
    made = utils.transform_sf_into_required_layout(sf, 130, 640, recipe, *groups or [None], is_sfa, disabled)
    if runtime.runtime_for(device).gpu.is_sm12x and not disabled and rows == 1:
        assert (made.dtype, made.shape[-2], made.stride()[-2:]) == (torch.int32, 130, (1, 132))
        assert utils.transform_sf_into_required_layout(made, 130, 640, recipe, *groups or [None], is_sfa) is made
    elif rows == 1:
        assert (made.dtype, made.stride()[-2:]) == (torch.float32, (1, 132))
    else:
        assert made is sf
    values = Random(device).values((*groups, 130, 640))
    assert torch.equal(*(reference.dequantise((values, scales), (rows, depth)) for scales in (sf, made)))


def test_transform_never_changes_a_value_silently(device, setenv):
    setenv(EMULATE="gb10")
    sf = torch.tensor([[1, 1.5], [2, 4]], device=device)
    assert utils.transform_sf_into_required_layout(sf, 256, 256, (128, 128)) is sf
    with pytest.raises(ValueError, match=r"sf\[0, 1\] is 1\.5.*disable_ue8m0_cast=True"):
        utils.transform_sf_into_required_layout(sf, 2, 256, (1, 128))
    assert torch.equal(utils.transform_sf_into_required_layout(sf, 2, 256, (1, 128), disable_ue8m0_cast=True), sf)


def test_transform_lets_padding_hold_anything(device, setenv):
    setenv(EMULATE="gb10")
    sf, ends = torch.full((256, 1), 1.5, device=device), torch.tensor([3, 130], dtype=torch.int32, device=device)
    sf[:3], sf[128:130] = 2, 0
    packed = utils.transform_sf_into_required_layout(sf, 256, 128, (1, 128), psum_layout=ends)
    assert packed[[2, 3, 129], 0].tolist() == [128, 255, 0]
    with pytest.raises(ValueError, match=r"sf\[130, 0\]"):
        utils.transform_sf_into_required_layout(sf, 256, 128, (1, 128), psum_layout=ends + 1 - (ends == 3).int())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reloaded_block_scales_fit_where_the_first_lie(play, dtype):
    device = play("gb10")
    first, second = (
        utils.transform_sf_into_required_layout(
            torch.full((2, 2), value, dtype=dtype, device=device), 256, 256, (128, 128)
        )
        for value in (1.0, 1.5)
    )
    values, d = torch.ones(256, 256, device=device).to(encoding.FP8), torch.zeros(1, 256, device=device)
    sm12x_gemm.fp8_gemm_nt((values[:1], torch.ones(1, 2, device=device)), (values, first.copy_(second)), d)
    assert d.unique().tolist() == [384]


def test_ue8m0_block_scales_are_packed_for_each_row(play):
    sf = torch.tensor([[0, 127], [254, 255]], dtype=torch.uint8, device=play("gb10")).view(torch.float8_e8m0fnu)
    packed = utils.transform_sf_into_required_layout(sf, 130, 256, (128, 128))
    assert packed[:, 0].tolist() == [0x7F00] * 128 + [0xFFFE] * 2


CASTS = pytest.mark.parametrize(
    ("cast", "options"),
    [
        (utils.per_token_cast_to_fp8, (False,)),
        (utils.per_token_cast_to_fp8, (True,)),
        (utils.per_token_cast_to_fp8, (True, 128, True)),
        (utils.per_token_cast_to_fp4, (False,)),
        (utils.per_token_cast_to_fp4, (True, 32)),
        (utils.per_token_cast_to_fp4, (True, 32, True)),
        (utils.per_block_cast_to_fp8, (False,)),
        (utils.per_block_cast_to_fp8, (True, 32)),
    ],
)


@CASTS
@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan])
def test_infinity_and_nan_never_become_finite(device, cast, options, special):
    x = torch.ones(2, 1024, dtype=torch.bfloat16, device=device)
    x[0, 0] = special
    for made in (cast(x, *options), getattr(reference, cast.__name__)(x, *options)):
        restored = reference.dequantise(made)
        assert restored[0, 0].isnan() and restored[:, 128:].isfinite().all()


@CASTS
def test_stacked_weights_are_quantised_one_by_one(device, cast, options):
    x = Random(device).normal((3, 37, 672), torch.bfloat16)
    values, scales = cast(x, *options)
    for group, weight in enumerate(x):
        expected = cast(weight, *options)
        assert same_bits(values[group], expected[0]) and same_bits(scales[group], expected[1])
        assert scales[group].stride() == expected[1].stride()


@CASTS
def test_no_quantiser_gives_a_gradient(device, cast, options):
    parts = cast(torch.ones(2, 128, dtype=torch.bfloat16, device=device, requires_grad=True), *options)
    for part in filter(torch.is_floating_point, parts):
        with pytest.raises(NotImplementedError, match=f"^{cast.__name__}: this call has no gradient"):
            part.float().sum().backward()


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda x: utils.transform_sf_into_required_layout(x, 256, 256, (1, 128, 128)), "is_sfa"),
        (lambda x: utils.transform_sf_into_required_layout(x, 256, 256, (1, 64)), r"recipe is \(1, 64\)"),
        (lambda x: utils.transform_sf_into_required_layout(x, 256, 512, (128, 128)), r"sf has shape.*\(2, 4\)"),
        (lambda x: utils.transform_sf_into_required_layout(x, 2, 256, (1, 128), 1), "num_groups=1"),
        (lambda x: utils.transform_sf_into_required_layout(x.to("meta"), 2, 256, (1, 128)), "sf is on meta"),
        (lambda x: utils.get_mn_major_tma_aligned_tensor(x.half()), "sf is torch.float16"),
        (lambda x: utils.get_mn_major_tma_aligned_packed_ue8m0_tensor(x[0]), "sf has shape"),
        (lambda x: utils.get_tma_aligned_size(4, 3), "element_size is 3"),
        (lambda x: utils.pack_ue8m0_to_int(x), "multiple of 4"),
        (lambda x: utils.per_block_cast_to_fp8(x[None, None], False), "x has shape"),
        (lambda x: utils.per_token_cast_to_fp4(x[:, :1], False), "even"),
        (lambda x: utils.per_token_cast_to_fp8(x.int(), False), "torch.int32"),
        (lambda x: utils.per_token_cast_to_fp8(x, False, 48), "gran_k"),
        (lambda x: utils.per_token_cast_to_fp8(x, False, 128, True), "use_ue8m0"),
    ],
)
def test_bad_arguments(device, call, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        call(torch.ones(2, 2, device=device))


def test_block_scales_are_the_block_maxima(device):
    x = torch.zeros(130, 200, device=device)
    x[127, 127], x[128, 0], x[129, 199] = 896, -224, 672
    values, scales = utils.per_block_cast_to_fp8(x, use_ue8m0=False)
    assert scales.flatten().tolist() == pytest.approx([2, 1e-4 / 448, 0.5, 1.5], rel=1e-6)
    assert torch.equal(reference.dequantise((values, scales)), x.double())
    assert utils.per_block_cast_to_fp8(x, use_ue8m0=True)[1][1].tolist() == [0.5, 2]


def test_fp4_rounds_to_nearest_and_ties_to_even(device):
    x = torch.tensor([[0.25, 0.26, 0.75, 1.25, 1.26, 1.75, 2.49, 2.5, 2.51, 3.5, 4.9, 5, 5.1, 6]], device=device)
    expected = torch.tensor([[0, 0.5, 1, 1, 1.5, 2, 2, 2, 3, 4, 4, 4, 6, 6]], device=device).double()
    for factor, packed in ((1, False), (-4, True)):
        made = utils.per_token_cast_to_fp4(x * factor, True, 32, packed)
        assert (made[0].dtype, made[0].shape) == (torch.int8, (1, 7))
        assert torch.equal(reference.dequantise(made, (1, 32)), expected * factor)


@pytest.mark.parametrize(
    ("dtype", "options", "k"),
    [
        (torch.bfloat16, (False,), 672),
        (torch.float16, (True, 128, True), 672),
        (torch.float32, (True, 32), 672),
        (torch.bfloat16, (True, 32, True), 133),
        on_gpu(torch.float32, (False, 32), 7168),
        on_gpu(torch.float16, (False,), 1),
    ],
)
def test_the_fp8_quantiser_is_one_kernel_with_the_references_bits(device, launches, dtype, options, k):
    random = Random(device)
    x = (random.normal((37, k)) * torch.exp2(random.integers(-20, 12, (37, 1)))).to(dtype)
    x[3] = 0
    for view in (x, x[:1], padded(x, 0, 8), *([shifted(x), padded(x, 0, 3)] if k % 8 else [])):
        launches.clear()
        made = sm12x_gemm.per_token_cast_to_fp8(view, *options)
        assert [plan.kernel for plan in launches] == ["quantise"]
        for part, expected in zip(made, reference.per_token_cast_to_fp8(view, *options), strict=True):
            assert same_bits(part, expected)
    assert made[1].stride() == expected.stride()
    assert sm12x_gemm.per_token_cast_to_fp8(x[:0], *options)[1].shape == (0, expected.shape[1])


@pytest.mark.gpu
def test_layouts_and_quantisers_can_be_captured(device):
    def work():
        scales = utils.per_token_cast_to_fp8(x, True)[1]
        return (
            utils.transform_sf_into_required_layout(scales, 37, 640, (1, 128)),
            utils.get_mn_major_tma_aligned_tensor(scales),
            utils.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales),
            *utils.per_block_cast_to_fp8(x, True),
            *utils.per_token_cast_to_fp4(x, True, 32, True),
        )

    x, graph = torch.zeros(37, 640, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = work()
    x.copy_(Random(device).normal(x.shape))
    graph.replay()
    assert all(map(same_bits, captured, work()))


HELPERS = {
    "get_mn_major_tma_aligned_tensor": (),
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": (),
    "pack_ue8m0_to_int": (),
    "ceil_to_ue8m0": (),
    "transform_sf_into_required_layout": (128, 16384, (1, 128)),
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor": None,
    "cast_to_nvfp4": (),
    **{f"per_{kind}": (True,) for kind in ("token_cast_to_fp8", "token_cast_to_fp4", "block_cast_to_fp8")},
    "per_channel_cast_to_fp8": (True,),
}


@pytest.mark.parametrize("name", HELPERS)
def test_helpers_read_a_lazily_negated_view_as_its_values(device, name):
    powers = 2.0 ** torch.arange(128 * 128, device=device).remainder(7).view(128, 128)
    view = torch.complex(powers, -powers).conj().imag
    rest = (torch.tensor([16384], device=device).int(), [16384]) if HELPERS[name] is None else HELPERS[name]
    results = [tree_leaves(getattr(sm12x_gemm, name)(x, *rest)) for x in (view, powers)]
    assert view.is_neg() and all(map(same_bits, *results))
