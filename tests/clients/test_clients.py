"""Runs the in_*.py files here, each client in a process of its own, since their modules share names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import vllm_altered

HERE = Path(__file__).absolute().parent
ROOT = HERE.parents[1]
CLIENTS = Path(os.environ.get("TEST_CLIENTS_DIR") or ROOT / ".clients").absolute()

ALTERED = "in_vllm_altered.py"
# The older release skips the slowest tests: those of untested releases, and those that repeat a route.
OLDER = {"vllm-0.35.0": "not (trial or prewarm or later_release or glm or E8M0 or long_prefill)"}
WHOLE_MODELS = "models sparse linears experts block fusion check compare"
RUNS = [
    ("vllm-0.36.0", ["in_vllm_plugin.py", "in_vllm_wrappers.py", "in_vllm_layers.py", "in_vllm_prewarmed.py"]),
    # Whole models need a process of their own, since the tests above replace some models' packages.
    ("vllm-0.36.0", [f"in_vllm_{name}.py" for name in WHOLE_MODELS.split()]),
    ("vllm-0.36.0", [ALTERED]),
    ("vllm-0.35.0", ["in_vllm_models.py", "in_vllm_sparse.py"]),
    ("vllm-0.24.0", ["in_vllm_plugin.py", "in_vllm_wrappers.py"]),
    ("sglang-1.0.1", ["in_sglang_parts.py", "in_sglang_formats.py", "in_sglang_plugin.py", "in_sglang.py"]),
    ("transformers", ["in_transformers.py"]),
]
# Importing a client is most of the time on a CPU. With a GPU, compiling is, and parts may as well run side by side.
if torch.cuda.device_count():
    PARTS = [
        pytest.param(client, [file], only, id=f"{client}:{file}:{only}")
        for client, files in RUNS
        for file in files
        for only in (["9.0", "not 9.0"] if file in ("in_vllm_layers.py", "in_vllm_prewarmed.py") else [""])
    ]
else:
    PARTS = [pytest.param(client, files, "", id=f"{client}:{files[0]}") for client, files in RUNS]


def test_every_file_is_run():
    assert {file.name for file in HERE.glob("in_*.py")} == {file for _, files in RUNS for file in files}


@pytest.mark.parametrize(("client", "files", "only"), PARTS)
def test_client(client, files, only, tmp_path):
    folder = CLIENTS / ("dependencies" if client == "transformers" else client)
    if not folder.exists():
        if os.environ.get("TEST_CLIENTS_DIR"):
            pytest.fail(f"TEST_CLIENTS_DIR has no {client}")
        pytest.skip("needs the clients' source: run tools/fetch_clients.py")
    if files == [ALTERED]:
        folder = vllm_altered.make(folder, tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["--basetemp", tmp_path / "run", "-k", OLDER.get(client, only), "-p", "stand_ins"]
    if client.startswith("vllm"):
        command += ["-p", "vllm_host"]
    elif client.startswith("sglang"):
        command = [sys.executable, "-m", "sm12x_gemm", "run", "--", *command]
    path = os.pathsep.join(filter(None, (str(HERE), os.environ.get("PYTHONPATH"))))
    variables = os.environ | {"TEST_CLIENT": str(folder), "PYTHONPATH": path}
    if files[0].startswith("in_sglang_"):
        command += ["-p", "sglang_host"]
    done = subprocess.run([*command, *(HERE / file for file in files)], cwd=ROOT, env=variables, text=True)
    assert done.returncode == 0
