"""Describes what programs can rely on: names, arguments, flags and variables. A release stores the description."""

import argparse
import importlib
import inspect

from sm12x_gemm import cli

MODULES = [f"sm12x_gemm{suffix}" for suffix in ("", ".utils", ".utils.layout", ".utils.math", ".reference", ".nn")]


def parameters(value):
    """[name, kind, default] for each parameter of a function or class. A default that is no literal is "..."."""
    if not (inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, Exception))):
        return None

    def default(parameter):
        if parameter.default is parameter.empty:
            return None
        return repr(parameter.default) if isinstance(parameter.default, int | str | tuple | None) else "..."

    return [[each.name, each.kind.name, default(each)] for each in inspect.signature(value).parameters.values()]


def public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    return [name for name in own if not name.startswith("_")]


def names():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{name}": parameters(getattr(m, name)) for m in modules for name in public_names(m)}


def flags():
    """For each command, the choices of each flag or positional argument."""
    (commands,) = [action for action in cli._parser(None)._actions if isinstance(action, argparse._SubParsersAction)]
    return {
        name: {
            flag: [choice for choice in action.choices or () if isinstance(choice, str)]
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for name, parser in commands.choices.items()
    }
