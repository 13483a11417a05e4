"""The sm12x-gemm command. Each public module here is a subcommand, with add_arguments(parser) and run(args)."""

import argparse
import importlib
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..base.gpus import UnsupportedGpuError
from ..core.build import CacheMissError
from ..jit.driver import DriverError
from ..jit.nvrtc import NvrtcError

# What the user's input or machine can cause. Anything else is a bug, and keeps its traceback.
USER_ERRORS = (ValueError, OSError, UnsupportedGpuError, NvrtcError, DriverError, CacheMissError)


def _parser(first_argument: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sm12x-gemm", description="FP8 and FP4 kernels for SM120, SM121 and Hopper GPUs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    for name in [first_argument] if first_argument in names else names:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(subcommand=module.run)
        module.add_arguments(command)
    return parser


def _parse(arguments: list[str]) -> argparse.Namespace:
    if arguments[:1] != ["run"]:  # vLLM takes --tensor_parallel_size too
        arguments = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), each) for each in arguments]
    parser = _parser(arguments[0] if arguments else None)
    args, others = parser.parse_known_args(arguments)
    if "vllm_flags" in args:
        if others and arguments.index(others[0]) < arguments.index(args.model):
            parser.error(f"MODEL must come before vLLM's flags, such as {others[0]}")
        args.vllm_flags = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return args


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return f"sm12x-gemm: warning: {message}\n"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(list(sys.argv[1:] if argv is None else argv))
    format_before, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        status: int = args.subcommand(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has gone. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except USER_ERRORS as error:
        print(f"sm12x-gemm: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        warnings.formatwarning = format_before
