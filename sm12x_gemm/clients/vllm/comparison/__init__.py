"""Times one model in the installed vLLM, with and without the plugin, for `sm12x-gemm compare`.

This file has what the command and the engine's process tell each other.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

BATCHES = 1, 4, 16, 64
PREFILL = "prefill"
CASES = (*(f"batch {batch}" for batch in BATCHES), PREFILL)
REPEATS = 5


@dataclass(frozen=True, slots=True)
class Setup:
    model: str  # a folder or a Hugging Face id
    flags: Sequence[str]  # those of `vllm serve`
    is_reduced: bool = False  # the model has been cut down, so the GPU's time in a layer is measured
    cases: Sequence[str] = CASES
    continuation: Sequence[int] | None = None  # tokens that another engine has sampled, for this one to score


@dataclass(frozen=True, slots=True)
class Timing:
    """A case's repeats: in tokens a second, or for a reduced model in microseconds a layer."""

    repeats: list[float]
    # Where a whole model decodes in CUDA graphs: a step's microseconds, and those of the GPU in the model's layers.
    step_us: float | None = None
    layers_us: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.repeats)

    @property
    def spread(self) -> float:
        return (max(self.repeats) - min(self.repeats)) / self.median


@dataclass(frozen=True, slots=True)
class Engine:
    """An engine that has started."""

    start_seconds: float
    gpu: str
    ranks: int
    architecture: str
    quantisation: str | None
    layers: int
    drafts: str | None  # the method of speculative decoding
    prompt_tokens: int  # of each request that decodes
    prefill_tokens: int
    plugin: str  # its start-up line, or why it is not in use
    is_plugin_in_use: bool
    random_weights: str | None  # a digest of their shapes, which decide their values


@dataclass(frozen=True, slots=True)
class Scores:
    """Log-probabilities of one prompt's tokens, and of a continuation that was sampled or given."""

    prompt: list[float]
    continuation: list[float]
    tokens: list[int]


@dataclass(slots=True)
class Run:
    """All that is known so far of one start of vLLM."""

    doing: str = "starting vLLM"
    engine: Engine | None = None
    scores: Scores | None = None
    timings: dict[str, Timing] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # cases, each with the reason
    failure: str | None = None
    is_refused: bool = False  # the failure lies in the command line, so another start would meet it too
    is_over: bool = False
