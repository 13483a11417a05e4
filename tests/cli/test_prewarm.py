import json
import multiprocessing
import random
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import sm12x_gemm
from sm12x_gemm import testing
from sm12x_gemm.base.formats import ScaleFormat
from sm12x_gemm.base.gpus import GPUS
from sm12x_gemm.cli import main
from sm12x_gemm.core import build, manifest, planner, probe
from sm12x_gemm.core.plan import Target
from sm12x_gemm.ops.gemm.problem import GemmProblem
from sm12x_gemm.ops.logits.problem import LogitsProblem, ScheduleProblem
from sm12x_gemm.ops.prenorm.problem import PrenormProblem
from sm12x_gemm.ops.quantise.problem import QuantiseProblem
from sm12x_gemm.prewarm import config
from sm12x_gemm.prewarm.layers import Model, Parallel

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
UE8M0 = FP8 | {"scale_fmt": "ue8m0"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
INDEXER = dict(index_n_heads=64, index_head_dim=128)
V3 = dict(
    model_type="deepseek_v3", hidden_size=7168, intermediate_size=18432, moe_intermediate_size=2048,
    first_k_dense_replace=3, n_routed_experts=256, n_shared_experts=1, num_attention_heads=128, q_lora_rank=1536,
    kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, quantization_config=FP8,
)  # fmt: skip
V32 = V3 | INDEXER | dict(model_type="deepseek_v32", quantization_config=UE8M0)
V4 = INDEXER | dict(
    model_type="deepseek_v4", hidden_size=4096, moe_intermediate_size=2048, n_routed_experts=256, n_shared_experts=1,
    num_attention_heads=64, head_dim=512, q_lora_rank=1024, o_lora_rank=1024, o_groups=8, hc_mult=4,
    expert_dtype="fp4", quantization_config=UE8M0,
)  # fmt: skip
QWEN3 = dict(
    model_type="qwen3_moe", hidden_size=2048, intermediate_size=6144, moe_intermediate_size=768, num_experts=128,
    num_attention_heads=32, num_key_value_heads=4, head_dim=128, mlp_only_layers=[], quantization_config=FP8,
)  # fmt: skip
QWEN35_TEXT = dict(
    model_type="qwen3_5_moe_text", hidden_size=2048, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    num_experts=256, num_attention_heads=16, num_key_value_heads=2, head_dim=256, attn_output_gate=True,
    layer_types=["linear_attention", "full_attention"], linear_num_key_heads=16, linear_num_value_heads=32,
    linear_key_head_dim=128, linear_value_head_dim=128,
)  # fmt: skip
QWEN35 = dict(model_type="qwen3_5_moe", text_config=QWEN35_TEXT, quantization_config=FP8)

F32_ROWS, F32_BLOCKS, PACKED = ScaleFormat("f32", 1, 128), ScaleFormat("f32", 128, 128), ScaleFormat("packed", 1, 128)


@pytest.fixture(autouse=True)
def _own_cache(setenv, tmp_path):
    setenv(CACHE_DIR=tmp_path / "cache", EMULATE=None, BATCH_INVARIANT=None)


@pytest.fixture
def save(tmp_path):
    def write(fields, encoding="utf-8"):
        (tmp_path / "config.json").write_text(fields if isinstance(fields, str) else json.dumps(fields), encoding)
        return str(tmp_path / "config.json")

    return write


@pytest.fixture
def built(monkeypatch):
    """Runs prewarm, and gives the sources that it would compile."""

    def prewarm(*arguments):
        sources = set()
        with monkeypatch.context() as patch:
            patch.setattr(build, "build_all", lambda given, *_, **__: sources.update(given) or build.Counts(0, 0))
            assert main(["prewarm", *map(str, arguments)]) == 0
        return sources

    return prewarm


def refusal(capsys, *arguments):
    assert main(["prewarm", "--gpu", "gb10", "--dry-run", *map(str, arguments)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def shapes(path, **parallel):
    problems = [layer.problem for layer in Model(config.load(path), Parallel(**parallel)).layers()]
    gemms = [problem for problem in problems if isinstance(problem, GemmProblem)]
    return {f"{p.n}x{p.k}" if p.grouping == "dense" else f"{p.grouping}:{p.groups}x{p.n}x{p.k}" for p in gemms}


V3_TP8 = "2112x7168 3072x1536 4096x512 7168x2048 4608x7168 7168x2304 512x7168 7168x256"


@pytest.mark.parametrize(
    ("fields", "parallel", "expected"),
    [
        (V32, dict(tp=8), f"{V3_TP8} 8192x1536 indexed:256x512x7168 indexed:256x7168x256"),
        (
            V3,
            dict(tp=8, ep=True),
            f"{V3_TP8} indexed:32x4096x7168 indexed:32x7168x2048 masked:32x4096x7168 masked:32x7168x2048",
        ),
        (
            V4,
            dict(tp=2),
            "1536x4096 16384x1024 batched:4x1024x4096 4096x4096 8192x1024 2048x4096 4096x1024 "
            "indexed:256x2048x4096 indexed:256x4096x1024",
        ),
        (QWEN3, dict(), "5120x2048 2048x4096 indexed:128x1536x2048 indexed:128x2048x768"),
        (QWEN3, dict(tp=8), "768x2048 2048x512 indexed:128x256x2048 indexed:128x2048x128"),
        (QWEN3, dict(dp=2), "5120x2048 2048x4096 indexed:128x768x2048 indexed:128x2048x384"),
        (
            QWEN35,
            dict(),
            "9216x2048 12288x2048 2048x4096 1024x2048 2048x512 indexed:256x1024x2048 indexed:256x2048x512",
        ),
        (V32 | dict(quantization_config=NVFP4), dict(tp=8), ""),
    ],
)
def test_a_models_shapes_on_one_rank(save, fields, parallel, expected):
    assert shapes(save(fields), **parallel) == set(expected.split())


def test_experts_that_ranks_share_unevenly_are_built_for_both_counts(save):
    assert {"masked:42x1536x2048", "masked:43x1536x2048"} <= shapes(save(QWEN3), dp=3, ep=True)


def test_an_unknown_model_is_read_by_its_fields_with_a_warning(save):
    weights = {"group_0": {"weights": {"strategy": "block", "block_structure": [128, 128]}}}
    dense = dict(model_type="new", hidden_size=1024, intermediate_size=3072, num_attention_heads=8)
    with pytest.warns(UserWarning, match="inferred from its fields"):
        found = shapes(save(dense | dict(quantization_config={"config_groups": weights})))
    assert found == {"3072x1024", "1024x1024", "6144x1024", "1024x3072"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_found_in_its_folder_however_it_was_saved(save, tmp_path, encoding):
    expected = shapes(save(QWEN3))
    save(json.dumps(QWEN3 | {"hidden_size": 2048.0}, indent=2).replace("\n", "\r\n"), encoding)
    assert shapes(str(tmp_path)) == expected


def test_a_hub_id_is_downloaded_and_a_mistyped_path_is_not(save, monkeypatch, capsys):
    asked = []
    hub = SimpleNamespace(hf_hub_download=lambda *what: asked.append(what) or save(QWEN3))
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    monkeypatch.setitem(sys.modules, "huggingface_hub.errors", SimpleNamespace(EntryNotFoundError=KeyError))
    assert "5120x2048" in shapes("Qwen/Qwen3-30B-A3B-FP8")
    assert "No such file" in refusal(capsys, "--model", "models/config.json")
    assert asked == [("Qwen/Qwen3-30B-A3B-FP8", name) for name in ("config.json", "hf_quant_config.json")]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install huggingface_hub" in refusal(capsys, "--model", "Qwen/Qwen3-30B-A3B-FP8")


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ('{"hidden_size": 7168,', "", "not valid JSON"),
        ("[" * 100_000, "", "not valid JSON"),
        ("[]", "", "must be a JSON object"),
        ({}, "", "does not understand: it has no hidden_size"),
        (V3 | dict(v_head_dim=None), "", "does not understand: it has no v_head_dim"),
        (V3 | dict(hidden_size="7168"), "", 'hidden_size is "7168", but must be a whole number'),
        (V3 | dict(num_attention_heads=0), "", "num_attention_heads is 0"),
        (V3 | dict(quantization_config="fp8"), "", "must be an object"),
        (V3 | dict(quantization_config={"weight_block_size": [128, 64]}), "", "does not understand: its scale blocks"),
        (V3 | dict(layer_types=["mamba"]), "", 'does not understand: it has layers of type "mamba"'),
        (V32 | dict(index_n_heads=4), "", "8 to 128 heads"),
        (V3, "--tp 3", "--tp 3 does not divide num_attention_heads, which is 128"),
        (V4, "--tp 16", "--tp 16 does not divide o_groups"),
        (QWEN35, "--tp 8", "--tp 8 does not divide shared_expert.down_proj into whole"),
        (QWEN3, "--dp 256 --ep", "cannot spread the 128 experts"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_prewarmed_gets_one_line_with_the_cause(save, capsys, fields, options, message):
    assert message in refusal(capsys, "--model", save(fields), *options.split())


def test_a_model_with_nothing_for_us_says_so_and_succeeds(save, built, capsys):
    assert built("--model", save(QWEN35 | dict(quantization_config={"quant_method": "awq"})), "--gpu", "gb10") == set()
    assert "has nothing for sm12x_gemm" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give --model"),
        ("--gemm 128x100", "K must be a multiple of 16"),
        ("--gemm 0x128", "N must be 1 to"),
        ("--gemm 128x128 --tp 2", "need --model"),
        ("--gemm 128x128 --gpu rtx-4090", "unknown GPU"),
    ],
)
def test_bad_options_get_one_line_with_the_cause(capsys, options, message):
    assert message in refusal(capsys, *options.split())


def test_with_no_gpu_one_must_be_named(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["prewarm", "--gemm", "128x128"]) == 1
    assert "--gpu rtx-pro-6000" in capsys.readouterr().err


def sources_for(problems, gpu, target=None):
    return {plan.source(target or Target.of(gpu.arch)) for plan in {planner.plan(problem, gpu) for problem in problems}}


def test_a_shape_is_covered_at_every_m_by_eight_kernels_a_layout(built):
    gpu, sources = GPUS["rtx-pro-6000"], built("--gemm", "2112x7168", "--gpu", "rtx-pro-6000")
    rows = (*range(1, 300), *random.Random(0).sample(range(300, 16385), 200))
    for sfa in (F32_ROWS, PACKED):
        for sfb in (F32_BLOCKS, PACKED):
            assert sources_for([GemmProblem(m, 2112, 7168, sfa, sfb) for m in rows], gpu) <= sources
            assert len(planner.all_plans(GemmProblem(1, 2112, 7168, sfa, sfb), gpu)) <= 8
    assert probe.source("sm_120a") in sources


@pytest.mark.parametrize(
    ("name", "fields", "sent"),
    [
        (
            "gb10",
            V32,
            [(F32_ROWS, F32_BLOCKS, "dense"), (PACKED, F32_BLOCKS, "dense"), (PACKED, F32_BLOCKS, "indexed")],
        ),
        ("gb10", V3, [(F32_ROWS, F32_BLOCKS, "indexed"), (PACKED, F32_BLOCKS, "dense")]),
        ("h100", V32, [(F32_ROWS, F32_BLOCKS, grouping) for grouping in ("dense", "indexed", "psum")]),
    ],
)
def test_a_model_is_covered_in_the_layouts_of_warm_up_and_serving(save, built, name, fields, sent):
    problems = [
        GemmProblem(m, 7168, 256, sfa, sfb)
        if grouping == "dense"
        else GemmProblem(m * alignment, 7168, 256, sfa, sfb, grouping=grouping, groups=256, alignment=alignment)
        for sfa, sfb, grouping in sent
        for m in (1, 9, 40, 255, 256, 700, 8192)
        for alignment in (32, 64, 128)
    ]
    if "index_n_heads" in fields:
        problems += [ScheduleProblem(), LogitsProblem(64), *(LogitsProblem(64, page=64, next_n=n) for n in (1, 2))]
    assert sources_for(problems, GPUS[name]) <= built("--model", save(fields), "--tp", 8, "--gpu", name)


def test_v4_is_covered_with_its_einsum_prenorm_and_fp4_experts(save, built):
    fp4 = dict(sfb=ScaleFormat("packed", 1, 32), b_type="e2m1", grouping="indexed", groups=256)
    problems = [
        GemmProblem(5, 1024, 4096, PACKED, F32_BLOCKS, grouping="batched", groups=4),
        GemmProblem(1024, 2048, 4096, F32_ROWS, **fp4),
        GemmProblem(1024, 4096, 1024, PACKED, **fp4),
        *(PrenormProblem(m, 24, k, 4) for m in (1, 8192) for k in (4096, 16384)),
    ]
    assert sources_for(problems, GPUS["gb10"]) <= built("--model", save(V4), "--tp", 2, "--gpu", "gb10")


def test_emulation_and_invariance_are_followed(built, setenv):
    setenv(EMULATE="gb10", BATCH_INVARIANT=1)
    problem = GemmProblem(1, 256, 4096, PACKED, invariant=True)
    assert sources_for([problem], GPUS["gb10"], Target("sm_90a", False)) <= built("--gemm", "256x4096", "--gpu", "h100")


def test_a_recorded_run_prewarms_another_gpu_once(device, setenv, tmp_path, capsys):
    def prewarm(*options):
        assert main(["prewarm", "--manifest", str(file), "--gpu", "gb10", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    setenv(RECORD=(file := tmp_path / "new/run.jsonl"))
    sm12x_gemm.per_token_cast_to_fp8(torch.ones((1, 128), dtype=torch.bfloat16, device=device), False)
    setenv(RECORD=None, NO_COMPILE=1)
    assert prewarm("--dry-run")["missing"] == 2
    assert prewarm().items() >= {"compiled": 2, "cached": 0}.items()
    assert prewarm().items() >= {"compiled": 0, "cached": 2}.items()
    (source,) = sources_for([QuantiseProblem()], GPUS["gb10"])
    assert build.cubin(source).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_no_call_compiles_after_prewarming_the_local_gpu(device, setenv):
    setenv(NO_COMPILE=1)
    assert main(["prewarm", "--gemm", "576x1024"]) == 0
    for m in (1, 16, 17, 100, 1000, 5000):
        case = testing.dense(m, 576, 1024, device)
        case.run()
        assert case.check() <= 1


@pytest.mark.filterwarnings("ignore:sm12x_gemm cannot save")
def test_prewarm_fails_if_it_cannot_save(setenv, tmp_path, capsys):
    setenv(RECORD=tmp_path / "run", CACHE_DIR=tmp_path / "run/cache")
    manifest.record(ScheduleProblem())
    assert main(["prewarm", "--manifest", str(tmp_path / "run"), "--gpu", "h100"]) == 1
    assert "could not be saved" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ranks_share_a_manifest_that_holds_each_problem_once(setenv, tmp_path):
    problems = [GemmProblem(1, 64 * n, 128, PACKED) for n in range(1, 30)]
    problems += [GemmProblem(1, 8, 8, None, None, "bf16"), LogitsProblem(32), PrenormProblem(1, 24, 64)]
    setenv(RECORD=(file := tmp_path / "run.jsonl"))

    def rank(seed):
        for problem in random.Random(seed).sample(problems, len(problems)):
            manifest.record(replace(problem, m=seed + 1) if hasattr(problem, "m") else problem)

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[seed]) for seed in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert set(manifest.read(file)) == set(problems)
    assert len(file.read_text().splitlines()) == len(problems)


def test_a_manifest_that_cannot_be_written_only_warns(setenv, tmp_path):
    setenv(RECORD=tmp_path)
    with pytest.warns(UserWarning, match="SM12X_GEMM_RECORD: cannot write"):
        manifest.record(ScheduleProblem())


def line(version=1, **fields):
    return json.dumps({"version": version, "problem": dict(kind="gemm", m=1, n=128, k=128) | fields})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        (f"{line()}\n\n{line()[20:]}", "line 3 is not valid JSON"),
        (line(version=2), "version is 2"),
        ('{"hidden_size": 1}', "not a manifest"),
        (line(kind=["gemm"]), '"kind" is one of'),
        (line(n="128; }"), 'n is "128; }", but must be a whole number'),
        (line(b_type="../x"), "must be one of e4m3, e2m1, bf16"),
        (line(tile=1), 'unknown field "tile"'),
        (line(sfa={"type": "f32", "rows": 1}), "sfa lacks depth"),
        (line(sfa={"type": "f32", "rows": 0, "depth": 128}), "a scale covers"),
        (line(sfb=None), "bf16 has no scales"),
    ],
    ids=range(11),
)
def test_a_bad_manifest_gets_one_line_with_the_cause(tmp_path, capsys, text, message):
    (tmp_path / "run").write_text(text)
    assert message in refusal(capsys, "--manifest", tmp_path / "run")
