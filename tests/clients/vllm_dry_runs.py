"""Dry runs in a fork of the tests' process, which has imported vLLM already."""

import multiprocessing
import os

import pytest
import stand_ins
from vllm_host import plugins

from sm12x_gemm.base.environment import environment
from sm12x_gemm.clients.vllm import dry_run, plugin
from sm12x_gemm.clients.vllm.dry_run import child


def _in_a_fork(command, env, **options):
    def answer():
        os.environ.update(env)
        environment.cache_clear()
        plugins.plugins_loaded = plugin._done = False
        child.main(command[3])

    (process := multiprocessing.get_context("fork").Process(target=answer)).start()
    process.join()
    return dry_run.subprocess.CompletedProcess(command, process.exitcode)


@pytest.fixture
def spawned(tmp_path, monkeypatch):
    """For a real child. It gets the stand-ins for other packages, but vLLM's compiled modules stay absent."""
    (tmp_path / "sitecustomize.py").write_text(
        "import stand_ins\nstand_ins.ABSENT = [name for name in stand_ins.ABSENT if '._' not in name]\n"
        "stand_ins.ABSENT += " + repr([name for name in stand_ins.ABSENT if name.startswith("transformers")])
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")


@pytest.fixture
def forked(server, spawned, monkeypatch):
    """A process that has started CUDA cannot be forked, so with a GPU the child is the real one."""
    run = dry_run.subprocess.run
    if not stand_ins.ON_GPU:
        monkeypatch.setattr(
            "subprocess.run",
            lambda command, **options: (_in_a_fork if dry_run._START in command else run)(command, **options),
        )
