"""Runs one engine in a process group of its own, and leaves none of it behind. This side imports no vLLM."""

import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from . import Run, Setup

POLL_SECONDS = 0.1
# An engine gets a while to release its shared memory. The driver may then take longer to free the GPU's.
PATIENCE_SECONDS = {signal.SIGTERM: 5, signal.SIGKILL: 60}
# `vllm serve` sets this for itself. As a library, vLLM would fork its workers.
AS_VLLM_SERVE = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
# The shell ends the group when its input closes, which happens however this process dies.
_START = (
    "import subprocess, sys; subprocess.Popen(['sh', '-c', 'read _; kill -s KILL 0']); sys.path[:] = sys.argv[2:]; "
    f"from {__package__}.child import main; main(sys.argv[1])"
)
_LOGGED_ERROR = re.compile(r"\bERROR .*?\] ([\w.]*(?:Error|Exception)\b.*)")


def _is_alive(group: int) -> bool:
    """Zombies do not count: in a container there may be nothing that reaps them."""
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, _, its_group, *_ = file.read_bytes().rpartition(b")")[2].split()
            if int(its_group) == group and state != b"Z":
                return True
    return False


def _signal_and_wait(group: int, number: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)
    deadline = time.monotonic() + PATIENCE_SECONDS[number]
    while _is_alive(group) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _stop(group: int) -> None:
    try:
        _signal_and_wait(group, signal.SIGTERM)
    finally:  # also after a second Ctrl-C
        _signal_and_wait(group, signal.SIGKILL)


def _cause(run: Run, status: int, log: str) -> str:
    """An error in one of vLLM's other processes reaches the first only as "see above"."""
    if run.failure is None:
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        return f"its process ended with {ending}. {log.strip().rpartition(chr(10))[2]}".strip()
    logged = _LOGGED_ERROR.search(log)
    return logged[1] if logged and "above" in run.failure else run.failure


def run_engine(
    setup: Setup, variables: Mapping[str, str], on_progress: Callable[[str], None], verbose: bool = False
) -> Run:
    """`on_progress` is called often, with what the engine is doing. `verbose` copies vLLM's log to stderr."""
    with TemporaryDirectory(prefix="sm12x-gemm-") as folder:
        news, log = Path(folder, "run"), Path(folder, "log")
        Path(folder, "setup").write_bytes(pickle.dumps(setup))
        news.write_bytes(pickle.dumps(run := Run()))
        command = [sys.executable, "-u", "-c", _START, folder, *sys.path]
        with (
            log.open("a") as written,
            log.open(errors="replace") as followed,
            subprocess.Popen(
                command,
                env={**AS_VLLM_SERVE, **os.environ, **variables},
                stdin=subprocess.PIPE,
                stdout=written,
                stderr=written,
                start_new_session=True,
            ) as child,
        ):
            try:
                while not run.is_over and child.returncode is None:
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(POLL_SECONDS)
                    run = pickle.loads(news.read_bytes())
                    sys.stderr.write(followed.read() if verbose else "")
                    on_progress(run.doing)
            finally:
                _stop(child.pid)
        if run.failure or not run.is_over:
            run.failure = _cause(run, child.returncode, log.read_text(errors="replace"))
        return run
