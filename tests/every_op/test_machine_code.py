"""What the compiler makes of the kernels for GPUs that the tests may never run on."""

import os
from dataclasses import replace
from itertools import pairwise

import pytest
from calls import SMALL
from sass import compile_all, listings

from sm12x_gemm import testing
from sm12x_gemm.base.formats import FLOAT32_BLOCKS, MXFP4_SCALES, NVFP4_SCALES, ScaleFormat
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.core import planner, runtime
from sm12x_gemm.core.plan import Target
from sm12x_gemm.core.probe import ProbePlan
from sm12x_gemm.jit import nvrtc
from sm12x_gemm.jit.source import Source, render
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.ops.linear.problem import LinearProblem
from sm12x_gemm.ops.logits.problem import LogitsProblem
from sm12x_gemm.ops.matmul.matrix import Matrix
from sm12x_gemm.ops.matmul.stream import MatmulStreamPlan
from sm12x_gemm.ops.matmul.tile import MatmulTilePlan
from sm12x_gemm.ops.moe.problem import MoeProblem
from sm12x_gemm.ops.prenorm.problem import PrenormProblem
from sm12x_gemm.ops.quantise.problem import QuantiseProblem
from sm12x_gemm.testing import FORMATS, FP4_TOKEN_FORMATS

PRO, GB10, H100 = GPUS["rtx-pro-6000"], GPUS["gb10"], GPUS["h100"]
SHARED_LIMIT = 101376
MMA = "[HQO]MMA"
GLOBAL_ACCESS = "LDG|STG|LD|ST|LDGSTS|ATOM|ATOMG|RED|REDG|UTMALDG|UTMASTG|UTMAREDG|UBLKCP"


def gemm(m, formats="float32", n=4096, k=7168, **rest):
    formats = (FORMATS | FP4_TOKEN_FORMATS)[formats]
    return GemmProblem(m, n, k, formats.sfa, formats.sfb, formats.b_type, a_fp4=formats.a_type == "e2m1", **rest)


def expert_layer(type, scales, *tokens, **rest):
    halves = (Matrix(512, 7168, type, scales), "silu"), (Matrix(7168, 256, type, scales), None)
    return [MoeProblem(m, 256, 8, *half, whole_scales=type == "e2m1", **rest) for m in tokens for half in halves]


_launches_by_gpu = {}


@pytest.fixture
def sample_launches(simulated, setenv, monkeypatch):
    """sample_launches(gpu) gives, for each operation's samples, the plans that it launches there. No kernel is run."""

    def launches_on(gpu):
        if gpu in _launches_by_gpu:
            return _launches_by_gpu[gpu]
        found = []
        monkeypatch.setattr(runtime.Runtime, "launcher", lambda self, plan, grid: lambda *_: found[-1].append(plan))
        setenv(EMULATE=gpu.name)
        for make in testing.samples(SMALL).values():
            found.append([])  # drawing a case may launch kernels too
            case, found[-1] = make(simulated), []
            case.run()
        return _launches_by_gpu.setdefault(gpu, found)

    return launches_on


@pytest.fixture
def sample_plans(sample_launches):
    """The same in one list, with the probe's plan."""
    return lambda gpu: [ProbePlan()] * gpu.is_sm12x + [plan for plans in sample_launches(gpu) for plan in plans]


@pytest.fixture
def each_family(sample_plans):
    """The same, with only the first plan for each kernel."""
    return lambda gpu: list({plan.kernel: plan for plan in reversed(sample_plans(gpu))}.values())


def read(some_plans, gpu, compiler=None):
    """Each plan's listing."""
    distinct = list(dict.fromkeys(some_plans))
    return dict(zip(distinct, listings([plan.source(Target.of(gpu.arch)) for plan in distinct], compiler), strict=True))


def expected_mmas(plan):
    """Every MMA opcode that the plan's kernel must have. It may have no other. None if that is not known here."""
    fp8 = "QMMA.SF.16832.F32.{}.{}.E8".format
    fp4, nvfp4 = "OMMA.SF.16864.F32.E2M1.E2M1.E8", "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"
    if plan.kernel == "probe":
        twins = "QMMA.16832.F32.E4M3.E4M3", "HMMA.16816.F32"
        return {fp8("E4M3", "E4M3"), fp8("E4M3", "E2M1"), fp8("E2M1", "E4M3"), fp4, nvfp4, *twins}
    if plan.kernel == "logits":
        return {fp4 if plan.type == "e2m1" else fp8("E4M3", "E4M3")}
    if plan.kernel in ("stream_gemm", "tile_gemm"):
        weights = plan.gemm.b_type.upper()
        if weights == "BF16":
            return {"HMMA.16816.F32.BF16"}
        if plan.gemm.a_fp4:
            return {nvfp4 if plan.gemm.is_nvfp4 else fp4 if weights == "E2M1" else fp8("E2M1", weights)}
        return {fp8(weights, "E4M3") if plan.kernel == "stream_gemm" else fp8("E4M3", weights)}
    if isinstance(plan, MatmulTilePlan) and plan.tokens:
        return {nvfp4 if plan.tokens.type == "e2m1" else fp8(plan.matrix.type.upper(), "E4M3")}
    if isinstance(plan, MatmulStreamPlan | MatmulTilePlan):
        return {"HMMA.16816.F32.BF16" if plan.matrix.x_type == "bf16" else "HMMA.16816.F32"}
    return {"prenorm": {"HMMA.1688.F32.TF32"}, "schedule": set(), "quantise": set()}.get(plan.kernel)


def code_faults(sass, smem_bytes, reads_inputs_early=False, most_spills=0):
    """The rules that need no plan."""
    if sass.find(r"CALL\.ABS"):
        yield "calls a driver routine"
    spills = sass.find("LDL|STL")
    loops = (sass.loop_through(at) for at in sass.find(MMA)[::8]) if spills else ()
    if len(spills) > most_spills or any(each.is_a("LDL|STL") for loop in loops for each in loop):
        yield f"spills ({len(spills)} local accesses)"
    if any(sass.zeros_read_too_soon()):
        yield "reads zeros too soon"
    if smem_bytes + sass.static_shared_bytes > SHARED_LIMIT:
        yield "has too much shared memory"
    forbidden = GLOBAL_ACCESS.removeprefix("LDG|") if reads_inputs_early else GLOBAL_ACCESS
    if any(instruction.is_a(forbidden) for instruction in sass.reachable_without("ACQBULK")):
        yield "uses global memory before the dependency wait"


def plan_faults(plan, sass):
    # Beside the most sums, a tile that widens may put a few words aside around its main loop.
    is_crowded = getattr(plan, "core", None) == "widening_mma" and plan.spare_registers < 48
    yield from code_faults(sass, plan.smem_bytes, plan.reads_inputs_early, 12 * is_crowded)
    mmas, expected = {sass.code[at].opcode for at in sass.find(MMA)}, expected_mmas(plan)
    # GeForce cards run an FP8 MMA that is not block-scaled at half the rate.
    if mmas != expected if expected is not None else sass.find(r"QMMA\.16832"):
        yield f"has the MMAs {sorted(mmas)}"
    if plan.kernel == "logits" or ((plan.kernel == "tile_gemm" or isinstance(plan, MatmulTilePlan)) and plan.registers):
        counts = [int(sass.code[at].operands.split()[-1], 16) for at in sass.find("USETMAXREG")]
        if len(counts) != 2:
            yield "has lost setmaxnreg"
        # One warpgroup gives registers up. The others would wait for ever for more than the block was launched with.
        elif 128 * min(counts) + (plan.threads - 128) * max(counts) > plan.threads * sass.registers:
            yield f"asks for {counts} registers a thread, but starts with {sass.registers}"


def check(some_plans, gpu, compiler=None):
    kernels = read(some_plans, gpu, compiler)
    faults = {plan: list(plan_faults(plan, sass)) for plan, sass in kernels.items()}
    if report := [f"{plan} {' and '.join(found)}" for plan, found in faults.items() if found]:
        pytest.fail("\n".join(report), pytrace=False)
    return kernels


def test_every_sample_on_sm_120(sample_plans):
    check(sample_plans(PRO), PRO)


def lets_successor_start_before_its_wait(sass):
    return any(instruction.is_a("PREEXIT") for instruction in sass.reachable_without("ACQBULK"))


@pytest.mark.parametrize("gpu", [PRO, H100], ids=lambda gpu: gpu.name)
def test_a_kernel_that_reads_inputs_early_starts_only_after_the_wait_of_the_one_before(sample_launches, gpu):
    """Only that wait makes the call's inputs final. So such a kernel is never a call's first."""
    calls = sample_launches(gpu)
    assert not [plans[0] for plans in calls if plans and plans[0].reads_inputs_early]
    before = read([plan for plans in calls for plan, following in pairwise(plans) if following.reads_inputs_early], gpu)
    assert not [plan for plan, sass in before.items() if lets_successor_start_before_its_wait(sass)]

    plan = next(iter(before))
    source = plan.source(Target.of(gpu.arch))
    head, _, body = source.text.rpartition(f"{source.entry}(")
    hasty = replace(source, text=f"{head}{source.entry}({body.replace('{', '{ griddep_launch_dependents();', 1)}")
    assert lets_successor_start_before_its_wait(*listings([hasty]))


def test_models_layers_that_are_short_of_registers():
    mxfp4 = Matrix(4096, 1024, "e2m1", ScaleFormat("e8m0", 1, 32))
    problems = [
        gemm(16, "bf16", n=256, k=4096, out_type="f32"),
        MoeProblem(1, 256, 6, mxfp4, None, whole_scales=True),
        LinearProblem(1, Matrix(8200, 2080, "e4m3", FLOAT32_BLOCKS)),
    ]
    check([planner.plan(problem, PRO) for problem in problems], PRO)


def test_the_tallest_nvfp4_tile_spills_nothing_in_its_main_loop():
    problem = LinearProblem(4096, Matrix(8192, 7168, "e2m1", NVFP4_SCALES), whole_scales=True)
    tallest = max(planner.all_plans(problem, PRO), key=lambda plan: getattr(plan, "block_m", 0))
    assert tallest.block_m == 128
    check([tallest], PRO)


def test_every_family_on_sm_121(each_family):
    check(each_family(GB10), GB10)


VARIANTS = {
    "stream": [
        gemm(4),
        gemm(16, "packed", n=576),
        gemm(16, "float32-32x32", k=1056, out_type="f32", accumulate=True, aligned=False),
        gemm(4, "mxfp4", grouping="masked", groups=32),
        gemm(1024, "float32-fp4", grouping="indexed", groups=256),
        gemm(4, "bf16", grouping="batched", groups=8),
    ],
    "tile": [
        gemm(64, n=576),
        gemm(32768, grouping="indexed", groups=8),
        gemm(32768, "mxfp4", grouping="psum", groups=8),
        gemm(256, "packed", grouping="masked", groups=32),
        gemm(4096, n=4099, k=1056, out_type="f32", accumulate=True, aligned=False),
        gemm(4096, "bf16", grouping="batched", groups=8, b_transposed=True),
        gemm(4096, "bf16", a_transposed=True, b_transposed=True),
        gemm(4096, "fp4-fp4"),
        gemm(4096, "float32-rows", k=4096, grouping="k_grouped", groups=8, out_type="f32", accumulate=True),
    ],
    "fp8 experts": expert_layer("e4m3", FLOAT32_BLOCKS, 1, 2048),
    "nvfp4 experts": expert_layer("e2m1", NVFP4_SCALES, 1, 16, 64),
    "mxfp4 experts": expert_layer("e2m1", MXFP4_SCALES, 4, 2048),
    "linear": [
        *(LinearProblem(m, Matrix(4096, 7168, "e2m1", NVFP4_SCALES), whole_scales=True) for m in (1, 16, 4096)),
        LinearProblem(4, Matrix(4099, 1056, "e4m3", FLOAT32_BLOCKS, "f16"), "f32", aligned=False),
    ],
    "others": [
        LogitsProblem(64),
        LogitsProblem(32, type="e2m1", out_type="bf16"),
        LogitsProblem(32, page=256, next_n=4),
        LogitsProblem(64, type="e2m1", page=64, next_n=2),
        PrenormProblem(8192, 24, 16384),
        QuantiseProblem("f32", 32, ue8m0=True, packed=True, aligned=False),
    ],
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name):
    check([planner.plan(problem, PRO) for problem in VARIANTS[name]], PRO)


def instructions_per_mma(plan, sass):
    loop = sass.loop_through(sass.find(MMA)[0])
    mmas = sum(instruction.is_a(MMA) for instruction in loop)
    steps = 2 if plan.steps == "fp4_fp4" else 4
    assert mmas >= steps * plan.block_m * plan.block_n // (16 * 8 * plan.warps_m * plan.warps_n), "not a whole stage"
    return len(loop) / mmas


FINEST = ScaleFormat("f32", 1, 32)
MAIN_LOOPS = {
    3: [gemm(4096, name) for name in ("mxfp4-mxfp4", "nvfp4")],
    4: [gemm(4096, name) for name in ("float32", "packed", "packed-float32")],
    8: [gemm(4096, name) for name in ("float32-rows", "float32-32x32", "mxfp8", "mxfp4", "bf16", "mxfp4-fp8")],
    # The exceptions: weights with a float32 scale for each row and 32 elements. Each of an MMA's four results then
    # needs its own FMA, and either a multiply or FP4 unpacking, which makes 8 by arithmetic alone.
    12: [gemm(4096, "float32-fp4"), replace(gemm(4096), sfa=FINEST, sfb=FINEST)],
}


@pytest.mark.parametrize("limit", MAIN_LOOPS)
def test_instructions_for_each_mma_in_the_tile_kernels_main_loop(limit):
    """The MMA counts as one. M is large: smaller tiles wait for memory, and not for instructions."""
    tiles = check([planner.plan(problem, PRO) for problem in MAIN_LOOPS[limit]], PRO)
    counts = {f"{p.folder} {p.gemm.b_type} {p.block_m}x{p.block_n}": instructions_per_mma(p, tiles[p]) for p in tiles}
    assert not {scales: count for scales, count in counts.items() if count > limit}


@pytest.mark.parametrize(
    ("type", "scales", "limit"), [("e4m3", FLOAT32_BLOCKS, 5), ("e2m1", MXFP4_SCALES, 5), ("e2m1", NVFP4_SCALES, 6)]
)
def test_instructions_for_each_mma_in_experts_on_quantised_tokens(type, scales, limit):
    """An SM12x warp has 16 cycles for each."""
    plans = [planner.plan(problem, PRO) for problem in expert_layer(type, scales, 8192, quantised=True)]
    for sass in check(plans, PRO).values():
        loops = [sass.loop_through(sass.find(MMA)[at]) for at in (0, -1)]
        assert min(len(loop) / sum(each.is_a(MMA) for each in loop) for loop in loops) <= limit


def test_hoppers_layers_overlap_their_mmas():
    """Short of registers, ptxas runs each wgmma to its end before the next, and says so only in its log."""
    problems = [
        *expert_layer("e2m1", NVFP4_SCALES, 8192),
        *(LinearProblem(m, Matrix(4096, 7168, "e2m1", MXFP4_SCALES)) for m in (4096, 256)),
    ]
    for sass in read([planner.plan(problem, H100) for problem in problems], H100).values():
        assert len(sass.find("WARPGROUP")) < len(sass.find("HGMMA"))
        assert not any(each.is_a("LDL|STL") for at in sass.find("HGMMA")[::8] for each in sass.loop_through(at))


@pytest.mark.parametrize("gpu", [PRO, H100], ids=lambda gpu: gpu.name)
def test_a_tile_takes_few_instructions_for_each_store_of_its_results(gpu):
    """Short of registers, the compiler would decode the bias and work out the address again for each."""
    plan = planner.plan(LinearProblem(4096, Matrix(24576, 4096, "e2m1", NVFP4_SCALES), whole_scales=True), gpu)
    sass = read([plan], gpu)[plan]
    stores = [at for at in sass.find("STG") if "128" not in sass.code[at].opcode]  # the others write a cut's parts
    assert len(stores) == plan.block_m // 4
    assert stores[-1] - stores[0] <= 15 * len(stores)


def test_hoppers_widest_tiles_do_not_spill():
    """Their sums and one product take nearly all registers, and a spill there costs a tenth of the speed."""
    problems = gemm(4096), gemm(16384, grouping="indexed", groups=8)
    every = [plan for problem in problems for plan in planner.possible(problem, H100)]
    tiles = [plan for plan in every if plan.block_m == 256 and plan.paired and plan.staged]
    assert len(tiles) == 2
    assert not any(sass.find("LDL|STL") for sass in read(tiles, H100).values())


@pytest.mark.parametrize("k", [128, 256])
def test_each_of_two_tiles_keeps_its_mmas_on_hopper(k):
    """NVRTC 13.0 and 13.5 drop one tile's where both are scaled alike and added to zeros."""
    halves = [MoeProblem(64, 8, 2, Matrix(256, k, "e4m3", None), each, quantised=True) for each in ("silu", None)]
    every = [plan for problem in halves for plan in planner.possible(problem, H100)]
    tiles = [plan for plan in every if (plan.block_m, plan.tiles, plan.warps) == (32, 2, 8)]
    assert len(tiles) == 2
    for plan, sass in read(tiles, H100).items():
        assert len(sass.find("QGMMA")) == 4 * plan.tiles * len(plan.heights)


def test_the_minima_of_groups_along_k_stay_apart_on_hopper():
    """NVRTC 13.0 and 13.5 drop the sign of a negated operand when they join two, and the tiles then load zeros."""
    plan = planner.plan(gemm(4096, "packed", k=4096, grouping="k_grouped", groups=8), H100)
    assert not read([plan], H100)[plan].find("VIMNMX3")


def check_compiles(some_plans, gpu, compiler=None):
    sources = [plan.source(Target.of(gpu.arch)) for plan in some_plans]
    cubins = compile_all(sources, compiler)
    assert all(source.entry.encode() in cubin for source, cubin in zip(sources, cubins, strict=True))


@pytest.mark.parametrize("name", ["h100", "b200"])
def test_every_family_compiles_for_other_architectures(name, each_family):
    check_compiles(each_family(GPUS[name]), GPUS[name])


@pytest.mark.parametrize("folder", os.environ.get("TEST_NVRTC_DIRS", "").split(os.pathsep))
def test_other_compilers(folder, each_family):
    if not folder:
        pytest.skip("set TEST_NVRTC_DIRS to folders that other NVRTC wheels were installed to with pip --target")
    compiler = nvrtc.Compiler.at(folder)
    check(each_family(PRO), PRO, compiler)
    check_compiles(each_family(H100), H100, compiler)


def test_the_rules_catch_a_kernel_that_breaks_them():
    text = render("common/ptx.cuh")
    text += """
        struct Params { TensorMap map; u32* data; };
        extern "C" __global__ void bad(const __grid_constant__ Params p) {
            __shared__ u32 fixed[64];
            u32 local[64];
            if (threadIdx.x < 32) griddep_wait(), sync_block();
            for (int i = 0; i < 64; ++i) local[i] = fixed[i] = load(p.data + i);
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%0];"
                         :: "r"(local[0]), "l"(p.data) : "memory");
            store(p.data, local[threadIdx.x] + fixed[threadIdx.x]);
        }
    """
    # It follows another kernel, so that its branches must be found among both.
    _, sass = listings([ProbePlan().source(Target.of(PRO.arch)), Source("bad", PRO.arch, "bad", text)])
    assert [fault.split()[0] for fault in code_faults(sass, SHARED_LIMIT)] == ["calls", "spills", "has", "uses"]
