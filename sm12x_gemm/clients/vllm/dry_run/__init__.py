"""Builds a model with the installed vLLM and the real plugin, but with no GPU, no weights and no kernels.

That changes vLLM and torch for good, so it happens in a child process. This file is the side that imports no vLLM.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from ....base.gpus import Gpu
from ....core.problem import Problem

MOST_SECONDS = 600
# The child finds its modules where this process does, and not in the current folder.
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__}.child import main; main(sys.argv[1])"


@dataclass(frozen=True, slots=True)
class Question:
    model: str  # a folder or a Hugging Face id
    flags: Sequence[str]  # those of `vllm serve`
    gpu: Gpu
    for_prewarming: bool = False  # every part is then offered, whatever the cache holds and whatever the card


@dataclass(frozen=True, slots=True)
class Kind:
    """Layers that differ only in their number."""

    name: str
    format: str
    count: int
    weight_bytes: int  # that a decode token reads of them all
    part: str | None  # the one that they were offered to
    reason: str | None  # why they are left to vLLM
    most_rows: int | None  # of a call that is taken, if larger ones go to vLLM's kernel


@dataclass(frozen=True, slots=True)
class Saving:
    """What vLLM can quantise as it loads."""

    layers: str
    format: str
    saved_bytes: int
    targets: dict[str, object]  # for --quantization-config


@dataclass(frozen=True, slots=True)
class Answer:
    architecture: str
    version: str  # vLLM's
    ranks: int  # that share each layer
    kinds: list[Kind]
    other_parts: list[tuple[str, str | None]]  # those that read no weights of their own, and why each is left
    in_the_way: list[str]  # the user's settings that cost layers
    remarks: list[str]
    savings: list[Saving]
    line: str  # the plugin's start-up line
    problems: list[Problem] = field(repr=False)  # those whose kernels the parts load

    @property
    def weight_bytes(self) -> int:
        return sum(kind.weight_bytes for kind in self.kinds)

    @property
    def taken_bytes(self) -> int:
        return sum(kind.weight_bytes for kind in self.kinds if kind.reason is None)


def child_variables(question: Question) -> dict[str, str]:
    """The child sees no GPU, so it takes no memory from a server that is running, and records no problems."""
    own = {"CUDA_VISIBLE_DEVICES": "", "SM12X_GEMM_EMULATE": question.gpu.name, "SM12X_GEMM_RECORD": ""}
    if question.for_prewarming:
        own |= {"SM12X_GEMM_NO_COMPILE": "", "SM12X_GEMM_DISABLE": "", "SM12X_GEMM_TAKEOVER": "1"}
    return os.environ | own | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


def ask(question: Question, verbose: bool = False) -> Answer:
    """Raises ValueError if vLLM refuses the model or the flags. `verbose` lets vLLM's log through to stderr."""
    with TemporaryDirectory(prefix="sm12x-gemm-") as folder:
        exchange, log = Path(folder, "exchange"), Path(folder, "log")
        exchange.write_bytes(pickle.dumps(question))
        with log.open("w") as kept:
            try:
                status = subprocess.run(
                    [sys.executable, "-c", _START, str(exchange), *sys.path],
                    env=child_variables(question),
                    stdin=subprocess.DEVNULL,
                    stdout=sys.stderr if verbose else kept,
                    stderr=subprocess.STDOUT,
                    timeout=MOST_SECONDS,
                ).returncode
            except subprocess.TimeoutExpired:
                raise ValueError(f"vLLM had not built the model after {MOST_SECONDS} s") from None
        if isinstance(outcome := pickle.loads(exchange.read_bytes()), Answer):
            return outcome
        if isinstance(outcome, Question):
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            outcome = f"the process that builds the model ended with status {status}. {last}"
        raise ValueError(outcome)
