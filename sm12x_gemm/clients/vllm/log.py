"""The plugin's lines in vLLM's log."""

import logging

from ... import __version__

_logger = logging.getLogger("vllm.sm12x_gemm")


def say(level: int, text: str) -> None:
    line = f"sm12x_gemm {__version__} {text}."
    if logging.getLogger("vllm").handlers:
        _logger.log(level, line)
    else:  # from 0.35 on, vLLM loads plugins before it sets up its log
        logging.StreamHandler().handle(_logger.makeRecord(_logger.name, level, __file__, 0, line, (), None))
