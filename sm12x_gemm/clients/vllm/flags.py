"""The flags of `vllm serve`, read by vLLM's own parser."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"`vllm serve` says: {message}")


def _parse(add_flags: Callable[[Any], Any], arguments: list[str], **options: Any) -> Any:
    parser = add_flags(importlib.import_module("vllm.utils.argparse_utils").FlexibleArgumentParser(**options))
    parser.error = _refuse
    return parser.parse_args(arguments)


def engine_args(model: str, flags: Sequence[str]) -> Any:
    """vLLM's AsyncEngineArgs for `vllm serve MODEL FLAGS`. It raises ValueError for flags that vLLM refuses."""
    kind, arguments = importlib.import_module("vllm.engine.arg_utils").AsyncEngineArgs, [*flags, f"--model={model}"]
    # The web server takes seconds to import, so its parser is only asked when the engine's does not know a flag.
    with suppress(ValueError):
        return kind.from_cli_args(_parse(kind.add_cli_args, arguments, allow_abbrev=False))
    server = importlib.import_module("vllm.entrypoints.common.cli_args")
    return kind.from_cli_args(_parse(server.make_arg_parser, [model, *arguments]))
