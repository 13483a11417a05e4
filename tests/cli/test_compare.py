"""sm12x-gemm compare, on the engine in stand_in/. clients/in_vllm_compare.py has what needs vLLM itself."""

import importlib.util
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from sm12x_gemm import cli
from sm12x_gemm.base.environment import environment
from sm12x_gemm.clients.vllm.comparison import Run, Setup, Timing, child, output, process, workloads
from sm12x_gemm.clients.vllm.comparison.findings import Comparison
from sm12x_gemm.clients.vllm.comparison.reduction import reduced

STAND_IN = Path(__file__).with_name("stand_in")
FIELDS = {"num_hidden_layers": 8, "hidden_size": 256, "num_attention_heads": 4}
DUMMY = "--load-format", "dummy"


@pytest.fixture(autouse=True)
def a_gpu(monkeypatch):
    monkeypatch.setattr("sm12x_gemm.cli.compare.torch", SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 1)))


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FIELDS))
    return str(tmp_path)


@pytest.fixture
def compare(model, monkeypatch, tmp_path, capsys):
    """compare(*flags, ours={...}) runs the command with its engines in this process, as each takes seconds to start."""
    spec = importlib.util.spec_from_file_location("vllm", STAND_IN / "vllm/__init__.py")
    spec.loader.exec_module(vllm := importlib.util.module_from_spec(spec))
    for name, module in (vllm.MODULES | {"vllm": vllm}).items():
        monkeypatch.setitem(sys.modules, name, module)
    for module in (child, workloads):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=vllm.clock))
    starts = []

    def run_here(setup, variables, on_progress, verbose):
        starts.append((variables.get("SM12X_GEMM_DISABLE"), list(setup.cases)))
        (tmp_path / "setup").write_bytes(pickle.dumps(setup))
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            environment.cache_clear()
            child.main(str(tmp_path))
        environment.cache_clear()
        return pickle.loads((tmp_path / "run").read_bytes())

    def run(*flags, **sides):
        monkeypatch.setenv("STAND_IN", json.dumps({name.replace("_", " "): each for name, each in sides.items()}))
        status, captured = cli.main(["compare", model, *flags]), capsys.readouterr()
        data = json.loads(captured.out) if "--json" in flags else None
        return SimpleNamespace(status=status, out=captured.out, err=captured.err, data=data, starts=starts)

    monkeypatch.setattr(process, "run_engine", run_here)
    return run


def test_the_table_has_each_sides_speed_in_steps_where_every_request_decodes(compare):
    done = compare(ours={"decode_us": 500, "token_us": 8, "start_s": 25, "shift": 0.02})
    assert done.status == 0
    assert done.out.startswith("**TinyForCausalLM, fp8** on Test Card\n")
    for batch in (1, 4, 16, 64):
        assert f"| Batch {batch}, tokens a second | {1000 * batch} | {2000 * batch} | 2.00 | 0.0% | 0.0% |" in (
            done.out.replace("1000.0", "1000")
        )
    assert "| Prefill, tokens a second | 100000 | 125000 | 1.25 |" in done.out
    assert "| Start-up, seconds | 40 | 25 |" in done.out
    assert "In prefill, the log-probabilities of 255 tokens differ by 0.0200 on average" in done.out
    assert "In decode, the log-probabilities of 128 tokens differ by 0.0200 on average" in done.out
    assert "slower" not in done.out and "host code" not in done.out and len(done.starts) == 2


def test_it_says_where_the_host_hides_the_layers_gain(compare):
    sides = {"ours": {"decode_us": 500, "request_us": 20, "host_us": 1100}, "stock": {"host_us": 1100}}
    out = compare("--no-search", **sides).out
    assert "| Batch 1, tokens a second | 909.1 | 909.1 | 1.00 |" in out
    assert "At batch 1, the model's layers take 0.52 ms of a step's 1.10 ms, and 1.00 ms in stock vLLM." in out
    assert "At batch 64, the model's layers" not in out
    assert "host code" not in compare("--no-search", "--pipeline-parallel-size", "2", **sides).out


def test_json_counts_accepted_drafts(compare):
    data = compare("--json", ours={"drafted": 2}).data
    assert data["sm12x_gemm"]["cases"]["batch 4"]["repeats"] == pytest.approx([12000] * 5)
    assert data["gain"] == pytest.approx({"batch 1": 3, "batch 4": 3, "batch 16": 3, "batch 64": 3, "prefill": 1})
    assert data["agreement"]["decode"] == {"mean": 0, "largest": 0, "tokens": 128}
    assert (data["gpu"], data["slower"], data["stock"]["failure"]) == ("Test Card", {}, None)


def test_a_reduced_model_gives_the_gpus_time_in_a_layer(compare):
    done = compare("--layers", "4", "--share", "2", *DUMMY, ours={"decode_us": 400})
    assert "fp8, 4 layers, one rank's share of 2, random weights**" in done.out
    assert "| Batch 16, microseconds a layer | 250.0 | 100.0 | 2.50 |" in done.out
    assert "| Prefill, microseconds a layer | 10240 | 10240 | 1.00 |" in done.out


def test_random_weights_of_other_shapes_are_not_compared(compare):
    done = compare(*DUMMY, stock={"weights": "padded"})
    assert "Log-probabilities are not compared" in done.out and "differ by" not in done.out


def test_a_batch_that_does_not_fit_is_left_out_with_the_reason(compare):
    done = compare("--max-num-seqs", "32", "--max-model-len=2048", stock={"room": 9})
    assert "| Batch 16, tokens a second | - | 16000 | - |" in done.out
    assert "Stock vLLM was not timed at batch 16, as the cache holds only 9 such requests." in done.out
    assert "was not timed at batch 64, as --max-num-seqs is 32." in done.out
    assert "a prompt of 512 tokens, and the prefill has 2047" in done.out
    assert done.status == 0


SLOW = {"decode_us": 500, "request_us": 20}


def test_a_slower_case_names_the_part_to_turn_off(compare):
    done = compare(ours=SLOW, without_moe=SLOW, without_linear={"decode_us": 800})
    assert "sm12x_gemm is slower than stock vLLM at batch 64." in done.out
    assert done.out.endswith("- For batch 64, set `SM12X_GEMM_DISABLE=linear`: the gain is then 1.25.\n")
    assert done.starts[2:] == [("moe", ["batch 64"]), ("linear", ["batch 64"])]


def test_the_search_ends_at_the_first_cure(compare):
    done = compare("--json", ours=SLOW)
    assert done.data["slower"] == {"batch 64": "moe"} and len(done.starts) == 3


@pytest.mark.parametrize(
    ("flags", "advice"),
    [([], "no single part is enough. `SM12X_GEMM_TAKEOVER=0`"), (["--no-search"], "with each of moe, linear.")],
)
def test_without_a_cure(compare, flags, advice):
    assert advice in compare(*flags, ours=SLOW, without_moe={"error": "no backend"}, without_linear=SLOW).out


@pytest.mark.parametrize(("repeats", "is_slower"), [([99] * 3, False), ([90] * 3, True), ([80, 90, 100], False)])
def test_a_loss_within_the_noise_is_not_called_slower(repeats, is_slower):
    ours, stock = (Run(timings={"prefill": Timing(each)}) for each in (repeats, [100] * 3))
    assert Comparison(ours, stock, times_layers=False).slower == ["prefill"] * is_slower


def test_a_failure_with_the_plugin_keeps_what_was_timed(compare):
    done = compare(ours={"dies_at": 10})
    assert done.status == 1
    assert "With sm12x_gemm, vLLM failed while timing batch 16: RuntimeError: an illegal memory access" in done.out
    assert "| Batch 4, tokens a second | 4000 | 4000 |" in done.out
    assert "| Batch 16, tokens a second | 16000 | - |" in done.out


@pytest.mark.parametrize(
    ("flags", "sides", "message"),
    [
        (["--no-such-flag"], {}, "`vllm serve` says: unrecognized arguments: --no-such-flag"),
        (["--layers", "2"], {}, "need --load-format dummy"),
        (["--share", "2", *DUMMY, "--speculative-config", "{}"], {}, "no pipeline and no drafts"),
        (["--layers", "9", *DUMMY], {}, "--layers is 9, but the model has 8"),
        (["--share", "3", *DUMMY], {}, "does not divide the model's num_attention_heads of 4"),
        (["--max-model-len", "512"], {}, "needs 1024 or more"),
        (["--worker-extension-cls", "a.B"], {}, "needs --worker-extension-cls for itself"),
        ([], {"ours": {"absent": "this GPU is too old"}}, "sm12x_gemm is not in use: this GPU is too old"),
    ],
)
def test_refusals_come_before_a_second_start(compare, flags, sides, message):
    done = compare(*flags, **sides)
    assert (done.status, done.out) == (1, "") and len(done.starts) <= 1
    assert message in done.err.splitlines()[-1]


def test_with_no_gpu_no_engine_is_started(compare, monkeypatch):
    monkeypatch.setattr("sm12x_gemm.cli.compare.torch.cuda.device_count", lambda: 0)
    done = compare()
    assert (done.status, done.starts) == (1, []) and "on a GPU, but none is visible" in done.err


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("-tp 2 --kv-cache-dtype=fp8 --enforce-eager", "-tp 2 --kv-cache-dtype fp8 --enforce-eager"),
        ("--api-key 1234 secret --hf-token=abc --host box", "--api-key ... ... --hf-token ... --host ..."),
        ('--config a.yaml -sc {"model":"/a=b"} --load-format /x', "--config ... -sc ... --load-format ..."),
    ],
)
def test_only_harmless_values_of_flags_are_shown(flags, shown):
    assert output.public_flags(flags.split()) == shown


# ---- Smaller models


def test_fewer_layers_pass_over_the_dense_ones_and_keep_their_settings():
    text = FIELDS | {"first_k_dense_replace": 3, "compress_ratios": list(range(9)), "engram_layer_ids": [1, 4, 7]}
    text |= {"hybrid_override_pattern": "abcdefgh", "model_type": "a_long_name", "indexer_types": ["own", *"1234567"]}
    ignored = ["lm_head", "model.layers.0*", "model.layers.3.attn*", "model.layers.4.attn*", "model.layers.5.attn*"]
    beside = {"quantized_layers": {"model.layers.2.a": 2, "model.layers.4.a": 4}}
    files = reduced({"text_config": text, "quantization_config": {"ignore": ignored}}, beside, 2, 1)
    assert files["config.json"] == {
        "text_config": text
        | {"num_hidden_layers": 2, "first_k_dense_replace": 0, "compress_ratios": [3, 4], "engram_layer_ids": [1]}
        | {"hybrid_override_pattern": "de", "indexer_types": ["own", "1"]},
        "quantization_config": {"ignore": ["lm_head", "model.layers.0.attn*", "model.layers.1.attn*"]},
    }
    assert files["hf_quant_config.json"] == {"quantized_layers": {"model.layers.1.a": 4}}


def test_a_share_divides_heads_and_widths_and_keeps_a_heads_size():
    fields = FIELDS | {"num_key_value_heads": 2, "intermediate_size": 2880, "index_n_heads": 64, "num_experts": 8}
    assert reduced(fields, None, None, 4)["config.json"] == fields | {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "intermediate_size": 736,
    }


# ---- Real processes


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture
def pids(tmp_path, monkeypatch):
    """The file in which stand-in engines note their processes."""
    monkeypatch.syspath_prepend(STAND_IN)
    monkeypatch.setitem(process.PATIENCE_SECONDS, signal.SIGTERM, 0.2)
    (file := tmp_path / "pids").touch()
    yield file
    for pid in filter(is_running, file.read_text().split()):
        os.kill(int(pid), signal.SIGKILL)


def test_stock_that_cannot_start_is_a_result_and_nothing_private_is_shown(model, pids, monkeypatch, capsys):
    host = socket.gethostname()
    error = f"ValueError: no attention backend on {host} (10.1.2.3) for '{model}'"
    monkeypatch.setenv("STAND_IN", json.dumps({"ours": {"core": str(pids)}, "stock": {"error": error}}))
    assert cli.main(["compare", model, "--api-key", "secret", "--verbose"]) == 0
    out, err = capsys.readouterr()
    assert "Stock vLLM could not start: ValueError: no attention backend on HOST (HOST) for 'PATH'" in out
    assert "| Batch 4, tokens a second | - | 4000 | - |" in out
    assert not [private for private in (model, "secret") if private in out]
    assert " s  sm12x_gemm: starting vLLM" in err and " s  stock vLLM: starting vLLM" in err and "harmless" in err
    assert [is_running(pid) for pid in pids.read_text().split()] == [False, False]


def test_an_engine_that_crashes_leaves_no_process(model, pids):
    settings = json.dumps({"stock": {"core": str(pids), "crashes": True}})
    run = process.run_engine(Setup(model, []), {"STAND_IN": settings, "SM12X_GEMM_TAKEOVER": "0"}, print)
    assert run.failure == "its process ended with Killed. last words"
    assert [is_running(pid) for pid in pids.read_text().split()] == [False, False]


def test_ctrl_c_leaves_no_process(model, pids, monkeypatch):
    def interrupt(self, news):
        if pids.read_text():
            raise KeyboardInterrupt

    monkeypatch.setattr("sm12x_gemm.cli.compare._Starter._tell", interrupt)
    monkeypatch.setenv("STAND_IN", json.dumps({"ours": {"core": str(pids), "hangs": True}}))
    assert cli.main(["compare", model]) == 130
    assert [is_running(pid) for pid in pids.read_text().split()] == [False, False]


def test_killing_the_command_leaves_no_process(model, pids, tmp_path):
    variables = {"STAND_IN": json.dumps({"ours": {"core": str(pids), "hangs": True}}), "TMPDIR": str(tmp_path)}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    with_a_gpu = "import torch, sm12x_gemm.cli as cli; torch.cuda.device_count = lambda: 1; cli.main()"
    with subprocess.Popen([sys.executable, "-c", with_a_gpu, "compare", model], env=os.environ | variables) as command:
        has_started = soon(pids.read_text)
        command.kill()
    assert has_started and soon(lambda: not any(map(is_running, pids.read_text().split())))
