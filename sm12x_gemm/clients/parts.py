"""`Part`, and the driver that offers a model's layers to the parts in the same way in every engine."""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.nn import Module

from ..base import settings
from ..base.environment import environment
from ..core.build import CacheMissError
from . import seams
from .kernels import NOT_CACHED
from .missing import Expected, Watch
from .report import Flag, Report
from .seams import ChangedSeamError, Seam

# Rounding to bfloat16 leaves about 0.003. A weight that is read in another order or scale leaves 0.2 or more.
TRIAL_TOLERANCE = 0.03

_Result = TypeVar("_Result")


@dataclass(frozen=True, slots=True)
class Trial:
    """A tiny layer that shows whether a part works on an untested release of its engine.

    Args:
        seam: What the trial exercises. A failure names it.
        run: Builds the layer, takes it and runs it. It gives pairs of a result and what that should be.
        variant: Layers whose seam and variant are equal share one run.
        load: Loads the kernels that `run` would launch. A dry run calls it instead, so that prewarm builds those.
    """

    seam: Seam
    run: Callable[[], Iterable[tuple[Tensor, Tensor]]]
    variant: Hashable = None
    load: Callable[[], object] = lambda: None


@dataclass(frozen=True, slots=True)
class Part:
    """One kind of layer that a plugin can take from its engine. Each function gets the plugin's `Model` first.

    Args:
        name: As SM12X_GEMM_DISABLE and the start-up line spell it.
        layers: Finds the model's layers of this kind, by their names.
        why_not: Why a layer must stay with the engine, or None once its kernels are loaded. It changes no layer.
        take: Moves a layer onto this library.
        seams: What every layer of the part relies on.
        tensors: Given a layer's name and the layer, what the checkpoint must hold for it.
        trial: Asked on an untested release. It raises ChangedSeamError if the layer has an option that is not known.
    """

    name: str
    layers: Callable[[Any], Mapping[str, Any]]
    why_not: Callable[[Any, Any], str | None]
    take: Callable[[Any, Any], None]
    seams: tuple[Seam, ...] = ()
    tensors: Callable[[Any, str, Any], Iterable[Expected]] | None = None
    trial: Callable[[Any, Any], Trial] | None = None


class Verdict(NamedTuple):
    """The part that a layer was offered to, and why it stays with the engine, or None if it was taken."""

    part: str | None
    reason: str | None


def first(reasons: Mapping[str, object]) -> str | None:
    """The first reason whose condition holds."""
    return next((reason for reason, holds in reasons.items() if holds), None)


def named_backend(flags: Mapping[str, object]) -> Flag | None:
    """The first of the engine's flags, given as {"--flag": value}, with which the user has chosen a kernel."""
    for name, value in flags.items():
        if value is not None and str(value).strip().lower() not in ("", "auto"):
            return Flag(f"{name} is {value}")
    return None


def _why_trial_fails(trial: Trial) -> str | None:
    try:
        for result, expected in trial.run():
            result, expected = result.double().cpu(), expected.double().cpu()
            if result.shape != expected.shape:
                return f"gave shape {tuple(result.shape)} for {tuple(expected.shape)}"
            if not (error := float((result - expected).norm() / expected.norm())) <= TRIAL_TOLERANCE:
                return f"had a relative error of {error:.2g}"
    except CacheMissError:
        return "found no kernel in the cache, and SM12X_GEMM_NO_COMPILE is set"
    except Exception as error:  # the engine's classes may have changed in any way
        return f"raised {error!r}"
    return None


class Adoption:
    """What becomes of one model's layers. A draft model gets its own.

    Args:
        engine: The engine's name, for the start-up line.
        is_tested: Whether this release of the engine has been tested. If not, a part must pass its trials first.
        wants_pdl: False if the user has turned programmatic dependent launch off by a setting of the engine's.
        is_dry: True if the model's tensors have no memory. Trials are then not run, and no load is watched.
    """

    def __init__(self, engine: str, is_tested: bool = True, wants_pdl: bool = True, is_dry: bool = False) -> None:
        self.report, self.is_tested, self.wants_pdl, self.is_dry = Report(engine), is_tested, wants_pdl, is_dry
        self.level = logging.INFO
        self.watch = Watch()
        self.taken: list[str] = []  # the names of the layers
        self.verdicts: dict[Module, list[Verdict]] = {}  # of each part that a layer was offered to
        self._tried: dict[Hashable, str | None] = {}

    def attempt(self, step: Callable[..., _Result], *arguments: Any) -> _Result | str:
        """Gives a failure as a reason and makes the line a warning, since an engine that differs must still serve."""
        try:
            return step(*arguments)
        except Exception as error:
            self.level = logging.WARNING
            return str(error) if isinstance(error, ChangedSeamError) else f"it could not be set up: {error!r}"

    def offer(self, part: Part, model: Any) -> bool:
        """Takes each of the part's layers that can be taken, and notes why not for the others. True if any was."""
        if isinstance(layers := self.attempt(part.layers, model), str):
            self.report.note(part.name, layers)
            return False
        if not layers:
            return False
        is_disabled = part.name in environment().disable
        why_none = "SM12X_GEMM_DISABLE names it" if is_disabled else self.attempt(seams.require, *part.seams)
        earlier = len(self.taken)
        for name, layer in layers.items():
            reason = why_none or self.attempt(self._take, part, model, name, layer)
            self.report.note(part.name, reason, name)
            if isinstance(layer, Module):
                self.verdicts.setdefault(layer, []).append(Verdict(part.name, reason))
        return len(self.taken) > earlier

    def _take(self, part: Part, model: Any, name: str, layer: Any) -> str | None:
        if reason := part.why_not(model, layer):
            if reason == NOT_CACHED:
                self.level = logging.WARNING
            return reason
        if not self.is_tested:
            self._prove(part, model, layer)
        expected = list(part.tensors(model, name, layer)) if part.tensors and not self.is_dry else []
        part.take(model, layer)
        self.watch.add(part.name, expected)
        self.taken.append(name)
        if self.wants_pdl:
            settings.prefer_pdl()
        return None

    def _prove(self, part: Part, model: Any, layer: Any) -> None:
        if part.trial is None:
            raise ChangedSeamError("it has no trial for an untested release")
        trial = part.trial(model, layer)
        if (kind := (trial.seam.target, trial.variant)) not in self._tried:
            self._tried[kind] = None if self.is_dry else _why_trial_fails(trial)
            if self.is_dry:
                trial.load()
        if failure := self._tried[kind]:
            raise ChangedSeamError(f"a tiny layer of {trial.seam} {failure}")
