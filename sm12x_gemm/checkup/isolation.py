"""Runs steps in another process, which a kernel may fault, crash or hang without ending this one.

A fault spoils its CUDA context for good, so the step after a failure gets a new process.
"""

import os
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from ..bench.workers import process_context
from ..core.plan import Plan
from ..core.runtime import runtime_for
from ..jit.driver import Launcher

# How long a process may be silent: while one kernel runs, and otherwise, as while it compiles.
KERNEL_SECONDS, STEP_SECONDS = 30.0, 900.0


@dataclass(frozen=True, slots=True)
class Failure:
    error: str
    running: str | None  # the plan of the kernel that had been launched and had not ended
    launched: list[str]  # those of all this library's kernels in the step


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _watch_launches(device: torch.device, pipe: Connection) -> None:
    """From now on each launch is announced and waited for, so that a fault is laid to the kernel that caused it."""
    runtime, synchronize = runtime_for(device), torch.get_device_module(device).synchronize
    make_launcher = runtime.launcher

    def launcher(plan: Plan, grid: int) -> Launcher:
        launch, name = make_launcher(plan, grid), repr(plan)

        def watched(parameters: bytes, pdl: bool) -> None:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return launch(parameters, pdl)
            synchronize(device)  # an earlier fault is not this kernel's
            pipe.send(("running", name))
            try:
                launch(parameters, pdl)
                synchronize(device)
            except Exception as error:
                # Callers catch errors and go on, which in a spoilt context would blame the kernels that follow.
                pipe.send(("failed", _describe(error)))
                os._exit(1)
            pipe.send(("running", None))

        return watched

    runtime.launcher = launcher  # type: ignore[method-assign]


def _serve(pipe: Connection, device: torch.device, setup: list[Callable[[], object]]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it, and ends this process
    warnings.showwarning = lambda message, *_, **__: pipe.send(("warning", str(message)))
    try:
        for prepare in setup:
            prepare()
        _watch_launches(device, pipe)
        while True:
            function, arguments = pipe.recv()
            result = function(*arguments)
            torch.get_device_module(device).synchronize(device)  # the step may have caught a peer's fault
            pipe.send(("done", result))
    except EOFError:
        return
    except Exception as error:
        pipe.send(("failed", _describe(error)))


class Worker:
    """Functions, arguments and results must be picklable. Each new process first calls the functions in `setup`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.setup: list[Callable[[], object]] = []
        self.warnings: list[str] = []
        self._child: tuple[Any, Connection] | None = None

    def _start(self) -> tuple[Any, Connection]:
        context = process_context()
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self.device, self.setup), daemon=True)
        process.start()
        theirs.close()  # so that the process's death ends the pipe
        return process, ours

    def stop(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join(KERNEL_SECONDS)  # a process that is stuck in the driver cannot be ended
            pipe.close()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result, or a Failure."""
        process, pipe = self._child = self._child or self._start()
        running: str | None = None
        launched: list[str] = []
        try:
            pipe.send((function, arguments))
            while pipe.poll(patience := KERNEL_SECONDS if running else STEP_SECONDS):
                kind, value = pipe.recv()
                if kind == "done":
                    return value
                if kind == "failed":
                    error = value
                    break
                if kind == "warning":
                    self.warnings.append(value)
                elif running := value:
                    launched.append(running)
            else:
                error = f"it did not end within {patience:g} s"
        except (EOFError, ConnectionError):
            process.join(KERNEL_SECONDS)
            status = process.exitcode or 0
            error = f"the process ended with {signal.strsignal(-status) if status < 0 else f'status {status}'}"
        self.stop()
        return Failure(error, running, list(dict.fromkeys(launched)))
