"""Hooks SGLang's functions through its own registry, where other plugins' hooks are too."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import seams
from ..seams import ChangedSeamError, Seam, Undo

_registered: set[str] = set()


def _while_live(seam: Seam, theirs: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """The registry cannot take a hook out again, so one that is not live passes its calls on."""
    if seam.hook and seam.target in seams.live:
        return seam.hook(theirs, *arguments, **options)
    return theirs(*arguments, **options)


def _register(seam: Seam) -> Undo:
    if seam.target not in _registered:
        registry, before = importlib.import_module("sglang.srt.plugins.hook_registry"), seam.find()
        registry.HookRegistry.register(str(seam), partial(_while_live, seam), registry.HookType.AROUND)
        registry.HookRegistry.apply_hooks()
        # SGLang only logs a hook that fails, and passes over a function that another plugin has hooked.
        if seam.find() is before:
            raise ChangedSeamError(f"SGLang did not apply the hook on {seam}")
        _registered.add(seam.target)
    return lambda: None


hook = partial(seams.hook, install=_register)
