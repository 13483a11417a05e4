"""The library's log of the plans that it chooses and the kernels that it compiles."""

import logging
import sys

from tqdm import tqdm

from .environment import environment


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(f"sm12x_gemm: {record.getMessage()}", sys.stderr)  # this keeps a progress bar whole


_logger = logging.getLogger("sm12x_gemm")
# The engines reconfigure the tree of loggers, so SM12X_GEMM_LOG writes through a logger that lies outside it.
_printer = logging.Logger("sm12x_gemm")
_printer.addHandler(_StandardError())


def debug(message: str, *values: object) -> None:
    """Logs to the logger `sm12x_gemm`, or to standard error instead if SM12X_GEMM_LOG is set."""
    (_printer if environment().log else _logger).debug(message, *values, stacklevel=2)
