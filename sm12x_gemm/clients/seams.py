"""The places in an engine's code that a plugin relies on: how it finds, checks and hooks them.

Whatever is not as the plugin expects raises ChangedSeamError, with a message that names the place.
"""

import dataclasses
import hashlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any

from torch import Tensor

Undo = Callable[[], object]

# The targets that `hook` has hooked in this process, each with the call that gives it back to the engine.
live: dict[str, Undo] = {}


class ChangedSeamError(Exception):
    """The engine differs from the one that the plugin was written for."""


@cache
def digest(code: Any) -> str:
    """Of a function's or a class's text."""
    return hashlib.sha256(inspect.getsource(inspect.unwrap(code)).encode()).hexdigest()[:12]


@dataclass(frozen=True, slots=True)
class Seam:
    """A function or class of the engine's.

    Args:
        target: Where it is, as "package.module:Class.member".
        parameters: The names of its parameters, with ", " between them. None accepts any.
        hook: What runs in its place once it is hooked. It gets the engine's function, and then the call's arguments.
        sources: For code that the plugin repeats or relies on line by line, the `digest` of each text that was read.
    """

    target: str
    parameters: str | None = None
    hook: Callable[..., Any] | None = None
    sources: tuple[str, ...] = ()

    @classmethod
    def class_of(cls, instance: object) -> "Seam":
        return cls(f"{type(instance).__module__}:{type(instance).__qualname__}")

    def __str__(self) -> str:
        return self.target.replace(":", ".")

    def exists(self) -> bool:
        try:
            self.find()
        except ChangedSeamError:
            return False
        return True

    def find(self) -> Any:
        """The engine's object, once its parameters and its source have been checked."""
        try:
            found = pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError) as error:
            raise ChangedSeamError(f"{self} cannot be found: {error}") from None
        if self.parameters is not None and (now := ", ".join(inspect.signature(found).parameters)) != self.parameters:
            raise ChangedSeamError(f"{self} takes ({now}), but ({self.parameters}) was expected")
        if self.sources and (now := digest(found)) not in self.sources:
            raise ChangedSeamError(f"{self} has a source that has not been read: {now}")
        return found

    def member(self, name: str, parameters: str) -> "Seam":
        """A method of this class."""
        return Seam(f"{self.target}.{name}", parameters)

    def is_class_of(self, instance: object) -> bool:
        """Goes by the name, so it imports nothing. A subclass does not count."""
        return self.target == Seam.class_of(instance).target


def require(*seams: Seam) -> None:
    for seam in seams:
        seam.find()


def _swap_in_modules(package: str, name: str, old: object, new: object) -> None:
    inside = f"{package}."
    for module in [sys.modules.get(each) for each in list(sys.modules) if each == package or each.startswith(inside)]:
        if getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)


def _rebind(seam: Seam) -> Undo:
    """A function that is hooked in the module that defines it is also hooked wherever it was imported by name."""
    theirs, (module, _, path), hook = seam.find(), seam.target.partition(":"), seam.hook
    assert hook is not None
    holder, _, name = path.rpartition(".")

    @wraps(theirs)
    def ours(*arguments: Any, **options: Any) -> Any:
        return hook(theirs, *arguments, **options)

    if not holder and getattr(theirs, "__module__", None) == module:
        swap = partial(_swap_in_modules, module.partition(".")[0], name)
        swap(theirs, ours)
        return partial(swap, ours, theirs)
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    stored = inspect.getattr_static(owner, name)
    setattr(owner, name, staticmethod(ours) if isinstance(stored, staticmethod) else ours)
    return partial(setattr, owner, name, stored)


def hook(*seams: Seam, install: Callable[[Seam], Undo] = _rebind) -> None:
    """Hooks all of these for the rest of the process, or raises and hooks none. A target is hooked only once.

    `install` is for an engine that has a way of its own to hook a function.
    """
    with ExitStack() as on_failure:
        for seam in seams:
            seam.find()
            if seam.target not in live:
                live[seam.target] = install(seam)
                on_failure.callback(unhook, seam.target)
        on_failure.pop_all()


def unhook(*targets: str) -> None:
    for target in targets:
        live.pop(target)()


@contextmanager
def hooked(*seams: Seam) -> Iterator[None]:
    """Hooks these until the block ends."""
    with ExitStack() as stack:
        for seam in seams:
            stack.callback(_rebind(seam))
        yield


def replace(owner: object, **members: object) -> None:
    """Sets all these members of one layer's object, or none. A name that the engine has dropped would go unread."""
    for name in members:
        if not hasattr(owner, name):
            raise ChangedSeamError(f"{type(owner).__module__}.{type(owner).__qualname__} has no {name}")
    for name, member in members.items():
        setattr(owner, name, member)


@dataclass(frozen=True, slots=True)
class Options:
    """The options of one of the engine's classes: a dataclass's fields, or else its constructor's parameters.

    Args:
        kind: The class.
        known: The options that the plugin has taken into account, with spaces between them.
        about: A pattern for the names that matter, where the class also holds the options of other layers.
    """

    kind: Seam
    known: str
    about: str = ""

    def _defaults(self, instance: object) -> dict[str, Any]:
        if dataclasses.is_dataclass(instance):
            # pydantic wraps some defaults in an object that describes the field.
            return {each.name: getattr(each.default, "default", each.default) for each in dataclasses.fields(instance)}
        parameters = list(inspect.signature(self.kind.find().__init__).parameters.values())[1:]
        return {each.name: each.default for each in parameters}

    def first_unknown(self, instance: object) -> str | None:
        """Such as "shift is 0.5", for the first other option that `instance` does not hold at its default."""
        for name, default in self._defaults(instance).items():
            if name in self.known.split() or not re.search(self.about, name):
                continue
            if not hasattr(instance, name):
                return f"{name} cannot be read"
            if isinstance(value := getattr(instance, name), Tensor):
                return f"{name} is a tensor"
            if value is not default and value != default:
                return f"{name} is {value}"
        return None

    def require_known(self, instance: object) -> None:
        if option := self.first_unknown(instance):
            raise ChangedSeamError(f"{self.kind} has an unknown option: {option}")
